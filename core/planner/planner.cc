#include "core/planner/planner.h"

#include "core/graph/status.h"

namespace meshplan {

absl::Status ValidateOptions(const PlanOptions& options) {
  RETURN_IF_ERROR(ValidateCluster(options.cluster));
  return options.mesh.empty() ? absl::OkStatus() : ValidateMesh(options.mesh, options.cluster);
}

absl::StatusOr<Plan> MakePlan(const Graph&, const PlanOptions&, Runner&) {
  return absl::UnimplementedError("the search is not written yet");
}

std::optional<int64_t> MinMemoryBudget(const absl::Status&) { return std::nullopt; }

}  // namespace meshplan

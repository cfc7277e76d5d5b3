#ifndef MESHPLAN_CORE_PLANNER_STANDARD_H_
#define MESHPLAN_CORE_PLANNER_STANDARD_H_

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "core/planner/mesh_planner.h"
#include "core/planner/plan.h"
#include "core/planner/workload.h"

namespace meshplan {

// Checks what can be checked without the model.
absl::Status ValidateLayout(const StandardLayout& layout, const Cluster& cluster);

// Plans standard layouts. The axes' roles pin the ordinary search, the stages get equal numbers of
// layers, and every layer recomputes alike. It refers to `workload`.
class Estimator {
 public:
  explicit Estimator(Workload& workload) : workload_(workload) {}

  // In any memory. The error says why the model cannot run so.
  absl::StatusOr<Candidate> Estimate(const StandardLayout& layout);

  absl::StatusOr<Plan> MakePlan(const StandardLayout& layout, int64_t budget);

 private:
  Workload::Granted MicroBatchesOf(const StandardLayout& layout);
  absl::StatusOr<MeshPlanner*> PlannerOf(StandardLayout layout);

  Workload& workload_;
  std::vector<std::pair<StandardLayout, std::unique_ptr<MeshPlanner>>> planners_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_STANDARD_H_

// Standard layouts are those that people write for other stacks: so many ranks of data, tensor,
// context and pipeline parallelism. This makes the plan of one, for `Estimate`.

#ifndef MESHPLAN_CORE_PLANNER_STANDARD_STANDARD_PLANNER_H_
#define MESHPLAN_CORE_PLANNER_STANDARD_STANDARD_PLANNER_H_

#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "core/plan/plan.h"
#include "core/planner/constraints/workload.h"
#include "core/planner/joint/arrangement_planner.h"
#include "core/planner/search/device_memory.h"

namespace meshplan {

// Checks what can be checked without the model.
absl::Status ValidateLayout(const StandardLayout& layout, const Cluster& cluster);

// Plans standard layouts. The axes' roles pin the ordinary search, the stages get equal numbers of
// layers, and every layer recomputes alike. It refers to `workload`.
class StandardPlanner {
 public:
  explicit StandardPlanner(Workload& workload) : workload_(workload) {}

  // In any memory. The error says why the model cannot run so.
  absl::StatusOr<Candidate> Estimate(const StandardLayout& layout);

  // The same, with the layout as it runs.
  absl::StatusOr<Finding> Find(const StandardLayout& layout);

 private:
  Workload::MicroBatching MicroBatchesOf(const StandardLayout& layout);
  absl::StatusOr<ArrangementPlanner*> PlannerOf(StandardLayout layout);

  Workload& workload_;
  std::vector<std::pair<StandardLayout, std::unique_ptr<ArrangementPlanner>>> planners_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_STANDARD_STANDARD_PLANNER_H_

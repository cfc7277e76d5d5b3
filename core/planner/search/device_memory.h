// Makes a plan fit its device, and not only its budget.
//
// The search limits live bytes. A GPU must also hold what PyTorch's caching allocator reserves
// beyond them, the CUDA context, NCCL's buffers and cuDNN's workspace:
//
//     | context | NCCL | cuDNN | margin | reserved by the allocator: live bytes, and holes |
//
// The holes depend on the whole program, so they are known only once there is one. If they are too
// large, the search runs again with that much less.

#ifndef MESHPLAN_CORE_PLANNER_SEARCH_DEVICE_MEMORY_H_
#define MESHPLAN_CORE_PLANNER_SEARCH_DEVICE_MEMORY_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/cluster/cluster.h"
#include "core/plan/plan.h"
#include "core/planner/constraints/workload.h"
#include "core/planner/joint/candidate.h"

namespace meshplan {

// What a search has found, and what it has to add to the winner's plan.
struct Finding {
  Candidate winner;
  std::optional<StandardLayout> layout;
  std::vector<Gain> gains;
  std::vector<RunnerUp> runners_up;
  std::vector<std::string> warnings;
};

// Live bytes for one search. The allocator's holes differ between the meshes of a pipeline, so in
// the one that won the search before, each mesh may have `spare_bytes` more.
struct Budget {
  int64_t bytes = 0;
  std::vector<int64_t> spare_bytes;
};

// The limit on live bytes for a request that gives none.
int64_t DefaultBudget(const Cluster& cluster);

// Calls `search` with `budget`, and then with smaller ones until the winner's reserved bytes fit,
// and makes its plan. If that leaves much unused, it tries once in between. The errors are those of
// the first call. If no smaller budget helps, the plan has a warning.
absl::StatusOr<Plan> FitDevice(const Workload& workload, int64_t budget,
                               absl::FunctionRef<absl::StatusOr<Finding>(const Budget&)> search);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SEARCH_DEVICE_MEMORY_H_

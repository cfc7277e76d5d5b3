// Estimates in microseconds what a search of an arrangement would find, as if the model were a
// stack of equal layers. It only decides which of thousands of arrangements are searched, so it
// errs on the low side.

#ifndef MESHPLAN_CORE_PLANNER_SEARCH_ROUGH_COSTS_H_
#define MESHPLAN_CORE_PLANNER_SEARCH_ROUGH_COSTS_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "core/plan/plan.h"
#include "core/planner/constraints/workload.h"
#include "core/planner/cost/host_time.h"

namespace meshplan {

struct RoughCost {
  Arrangement arrangement;
  double seconds = kInfinity;      // Infinite if it will not fit.
  double least_bytes = kInfinity;  // With all recomputed and sharded.
};

// It refers to `workload`.
class RoughCostModel {
 public:
  explicit RoughCostModel(const Workload& workload);

  // For all that the options leave open, in the order of `Arrangements`.
  std::vector<RoughCost> Estimate(int64_t budget) const;

 private:
  // Lowers `cost` by the layouts in which the innermost axis splits weights, or does not.
  void Consider(bool splits_weights, double in_flight, int64_t budget, RoughCost& rough) const;

  const Workload& workload_;
  using Counts = std::vector<std::pair<Kernel, int>>;  // The distinct ones, and their counts.
  Counts forward_, backward_;
  HostWork host_;                      // Of one micro-batch's kernels.
  std::vector<ParameterUse> weights_;  // Of a mean segment: the trained ones, and the frozen.
  double segments_ = 0;
  double heaviest_share_ = 0;  // Of the time, for the slowest segment.
  // For the whole batch.
  double input_bytes_ = 0, boundary_bytes_ = 0, saved_bytes_ = 0, most_saved_bytes_ = 0;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SEARCH_ROUGH_COSTS_H_

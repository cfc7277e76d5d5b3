// Estimates in microseconds what a search of an arrangement would find, as if the model were a
// stack of equal layers. It only decides which of thousands of arrangements are searched, so it
// errs on the low side.

#ifndef MESHPLAN_CORE_PLANNER_SEARCH_ROUGH_COSTS_H_
#define MESHPLAN_CORE_PLANNER_SEARCH_ROUGH_COSTS_H_

#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "core/plan/plan.h"
#include "core/planner/constraints/workload.h"
#include "core/planner/cost/kernel_counts.h"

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

  // For all that the options leave open, in the order of `Arrangements`. Those that leave nodes
  // idle follow, as far as they could be faster.
  std::vector<RoughCost> Estimate(int64_t budget) const;
  RoughCost Estimate(Arrangement arrangement, int64_t budget) const;

  // Of the kernels alone, when so many devices share them evenly.
  double KernelSeconds(int64_t devices) const { return SecondsOfPart(devices).total(); }

 private:
  enum class InnerAxis { kSplitsTokens, kSplitsWeights, kDealsExperts };

  struct PassSeconds {
    double forward = 0, backward = 0;
    double host = 0;  // To queue both.

    double total() const { return forward + backward; }
  };

  struct PassKernels {
    KernelCounts forward, backward;
  };

  struct Holdings {  // The micro-batches in flight on three meshes of a pipeline.
    double first = 1, middle = 1, last = 1;
  };

  void MoveToHost(Cost& cost, double room, const Timing& timing) const;
  // Lowers the cost by the layouts in which the innermost axis does this.
  void Consider(InnerAxis inner, const Holdings& in_flight, int64_t budget, RoughCost& rough) const;

  // Of forward and backward, for one of so many equal parts of the batch on the slowest device.
  // The experts are dealt out to `dealt` devices.
  PassSeconds SecondsOfPart(int64_t parts, int64_t dealt = 1) const;

  const Workload& workload_;
  double host_share_ = 0;  // Of the parameters, what may be stored on the host.
  PassKernels kernels_, expert_kernels_;
  std::vector<ParameterUse> weights_;  // Of a mean segment: the trained ones, and the frozen.
  std::vector<ParameterUse> experts_;  // The same for routed experts.
  double segments_ = 0, routed_segments_ = 0;
  int64_t expert_count_ = 0, row_length_ = 1;
  int64_t width_ = 0;  // It divides that of each layer's tokens. 0 if the model has none.
  mutable Memo<std::pair<int64_t, int64_t>, PassSeconds> by_parts_;
  mutable Memo<std::tuple<int, int, int>, Holdings> in_flights_;  // By the shape of a pipeline.
  double heaviest_share_ = 0;  // Of the time, for the slowest segment.
  // For the whole batch.
  double input_bytes_ = 0, boundary_bytes_ = 0, saved_bytes_ = 0, most_saved_bytes_ = 0;
  double routed_bytes_ = 0;  // Of a row for each choice of an expert, in all layers.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SEARCH_ROUGH_COSTS_H_

#ifndef MESHPLAN_CORE_ANALYSIS_REPLAY_OPTIMIZER_H_
#define MESHPLAN_CORE_ANALYSIS_REPLAY_OPTIMIZER_H_

#include <cstdint>

#include "absl/types/span.h"
#include "core/graph/runner.h"
#include "core/graph/tensor_type.h"

namespace meshplan {

// A device's part of a parameter that has a gradient.
struct TrainedShard {
  DType dtype;
  int64_t bytes = 0;
};

struct OptimizerMemory {
  int64_t state_bytes = 0;  // Live throughout a steady step.
  int64_t step_bytes = 0;   // The most that `step` needs beyond that.
};

// Of `torch.optim` with its default options, given the parameters in this order. Throws if a size
// overflows.
OptimizerMemory MemoryOf(Optimizer optimizer, absl::Span<const TrainedShard> shards,
                         DeviceType device);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_ANALYSIS_REPLAY_OPTIMIZER_H_

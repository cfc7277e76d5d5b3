// What each optimizer does for one parameter, on one device. The search, the replay and the time
// model all read this. To add one, write its function and give it a row in optimizers.cc.

#ifndef MESHPLAN_CORE_RUNNER_OPTIMIZERS_H_
#define MESHPLAN_CORE_RUNNER_OPTIMIZERS_H_

#include <cstdint>
#include <numeric>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "core/graph/tensor_type.h"
#include "core/runner/trace.h"

namespace meshplan {

// A device's part of a parameter that has a gradient.
struct TrainedShard {
  DType dtype;
  int64_t elements = 0;
  Shape shape;  // Of the whole parameter.
  bool is_hidden_matrix = false;

  int64_t bytes() const { return elements * dtype.bytes(); }
};

struct Update {
  using Tensors = absl::InlinedVector<int64_t, 6>;  // Their bytes.

  Tensors state;
  Tensors temporaries;  // Those that are live together when the step needs most.
  // The last temporary lives on until the next parameter's are made.
  bool lingers = false;

  // If there are any, the step takes all parameters of a dtype at once, so their temporaries are
  // live together. For each of its operators, the most tensors that one launch takes.
  absl::Span<const int> tensors_per_launch;
  int launches = 0;  // Otherwise it takes one at a time, with so many.

  double moved_bytes = 0;     // Read and written.
  double half_flop = 0;       // In matrix products.
  double gathered_bytes = 0;  // From the parameter's other devices.

  int64_t state_bytes() const { return std::reduce(state.begin(), state.end()); }
  int64_t temporary_bytes() const { return std::reduce(temporaries.begin(), temporaries.end()); }
  bool is_foreach() const { return !tensors_per_launch.empty(); }
};

struct Optimizer {
  // That of its class in `torch.optim` or `torchao.optim`, in lower case, and then each option that
  // is on and changes its memory. By this the client makes and recognizes the real one.
  std::string_view name;
  Update (*update)(const TrainedShard& shard, DeviceType device) = nullptr;
  bool has_setting = false;  // Other stacks have an option for it.
  // It needs nothing of a parameter's other shards, so the host can update one by itself.
  bool is_elementwise = true;
};

// What a parameter takes in host memory if it is stored there. It and its gradient are pinned.
int64_t HostBytes(const TrainedShard& shard, bool is_trained, Optimizer optimizer);

// The first is the default.
absl::Span<const Optimizer> Optimizers();

// `name` must be that of one.
Optimizer OptimizerNamed(std::string_view name);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RUNNER_OPTIMIZERS_H_

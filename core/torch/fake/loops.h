// The nodes that run their body several times, on the fake device. No turn is larger than the
// first, so only one or two run. They allocate and free as the client's loops do.

#ifndef MESHPLAN_CORE_TORCH_FAKE_LOOPS_H_
#define MESHPLAN_CORE_TORCH_FAKE_LOOPS_H_

#include <ATen/core/Tensor.h>

#include <functional>

#include "absl/types/span.h"
#include "core/torch/fake/fake_device.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {

using GraphRunner = std::function<Tensors(const Graph&, absl::Span<const at::Tensor>)>;

bool IsLoop(const Node& node);

// Its backward refers to `device`, and calls `run_graph` too.
Tensors RunLoop(const Node& node, absl::Span<const at::Tensor> operands, FakeDevice& device,
                const GraphRunner& run_graph);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_FAKE_LOOPS_H_

// Stands in for an operator that the server does not have, by the rule that its caller gave.

#ifndef MESHPLAN_CORE_TORCH_FAKE_CUSTOM_OP_H_
#define MESHPLAN_CORE_TORCH_FAKE_CUSTOM_OP_H_

#include <ATen/core/Tensor.h>

#include "absl/types/span.h"
#include "core/graph/graph.h"
#include "core/torch/fake/fake_device.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {

// Does what a rule says, as one kernel in forward and one in backward. It throws as LibTorch does.
// `rule` must last until backward has ended.
Tensors RunCustomOp(const Node& node, absl::Span<const at::Tensor> operands, FakeDevice& device);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_FAKE_CUSTOM_OP_H_

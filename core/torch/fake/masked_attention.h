// The gradient of `meshplan::masked_attention`, which the client registers in Python.

#ifndef MESHPLAN_CORE_TORCH_FAKE_MASKED_ATTENTION_H_
#define MESHPLAN_CORE_TORCH_FAKE_MASKED_ATTENTION_H_

#include "absl/types/span.h"
#include "core/torch/ops/operator.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {

// Calls its kernel, and records a function that saves its tensors and calls its backward kernel.
// `values` is indexed by ValueId.
Tensors RunMaskedAttention(const Node& node, const Operator& op,
                           absl::Span<const at::Tensor> values, at::Device device);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_FAKE_MASKED_ATTENTION_H_

// Made-up tensors to measure a call with, since a graph has no data.

#ifndef MESHPLAN_CORE_TORCH_MEASURE_OPERANDS_H_
#define MESHPLAN_CORE_TORCH_MEASURE_OPERANDS_H_

#include <ATen/core/Tensor.h>

#include "core/graph/graph.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {

// A tensor of this type. Floating-point elements are between 0 and 1, which nearly every operator
// takes, booleans are true, and integers are `integer`. It throws what LibTorch throws.
at::Tensor MakeUp(const TensorType& type, int64_t integer, at::Device device);

// Such tensors for the inputs of a call. Integers that decide how much work there is are spread as
// in training.
Tensors MakeUpOperands(const Graph& call, int64_t integer, at::Device device);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_MEASURE_OPERANDS_H_

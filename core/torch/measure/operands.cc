#include "core/torch/measure/operands.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/randint.h>

#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

// Undefined unless the call's node has a tensor of this name.
at::Tensor Named(const Graph& call, const Tensors& operands, std::string_view name) {
  const Argument* argument = call.nodes.front().Find(name);
  const auto* value = argument != nullptr ? std::get_if<Argument::Value>(&argument->data) : nullptr;
  return value != nullptr ? operands[value->id] : at::Tensor();
}

// Equal indices would make an embedding's backward contend for one row, or use only one expert.
void SpreadIndices(const at::Tensor& indices, const at::Tensor& weight) {
  if (!indices.is_non_overlapping_and_dense()) return;
  indices.copy_(at::randint(weight.size(0), indices.sizes(), indices.scalar_type()));
}

// The groups share out one dimension of an operand that has two. Kernels want aligned groups.
void SpreadOffsets(const at::Tensor& offsets, const at::Tensor& left, const at::Tensor& right) {
  constexpr int64_t kAlignment = 16;
  const int64_t size = left.dim() == 2 ? left.size(right.dim() == 2 ? 1 : 0) : right.size(-1);
  const int64_t groups = offsets.numel();
  const at::Tensor ends =
      at::linspace(0, size / kAlignment, groups + 1, at::kLong).mul_(kAlignment);
  ends.select(0, groups).fill_(size);
  offsets.copy_(ends.slice(0, 1));
}

}  // namespace

at::Tensor MakeUp(const TensorType& type, int64_t integer, at::Device device) {
  const at::IntArrayRef shape(type.shape.data(), type.shape.size());
  const at::IntArrayRef strides(type.strides.data(), type.strides.size());
  const at::TensorOptions options = at::device(device).dtype(ToTorch(type.dtype));
  const at::Tensor tensor =
      strides.empty() ? at::empty(shape, options) : at::empty_strided(shape, strides, options);
  // Through its storage, as the elements of a broadcast tensor overlap.
  const auto count = static_cast<int64_t>(tensor.storage().nbytes()) / tensor.element_size();
  const at::Tensor elements = tensor.as_strided({count}, {1});
  if (type.dtype.is_differentiable() && type.dtype.bytes() > 1) {
    elements.uniform_(0.1, 0.9);
  } else {
    elements.fill_(type.dtype == DType::kBool ? 1 : integer);
  }
  return tensor;
}

Tensors MakeUpOperands(const Graph& call, int64_t integer, at::Device device) {
  Tensors operands;
  for (const Input& input : call.inputs) operands.push_back(MakeUp(input.type, integer, device));
  const auto named = [&](std::string_view name) { return Named(call, operands, name); };
  const std::string& op = call.nodes.front().op;
  if (op == "aten.embedding") SpreadIndices(named("indices"), named("weight"));
  if (op == "meshplan.routed_linear") SpreadIndices(named("experts"), named("weight"));
  if (op == "aten._grouped_mm" && named("offs").defined()) {
    SpreadOffsets(named("offs"), named("self"), named("mat2"));
  }
  return operands;
}

}  // namespace meshplan

#include "core/torch/fake/custom_op.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "core/base/checked.h"
#include "core/torch/ops/autograd.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

int64_t SizeOf(absl::Span<const at::Tensor> tensors) {
  int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined()) bytes = CheckedSum(bytes, TypeOf(tensor).bytes());
  }
  return bytes;
}

void RecordKernel(const Node& node, int64_t flop, int64_t bytes, int launches, FakeDevice& device) {
  device.Record({.kind = node.rule->is_matmul ? Kernel::kMatmul : Kernel::kOther,
                 .dtype = node.rule->outputs.front().dtype,
                 .flop = flop,
                 .bytes = bytes,
                 .is_compiled = node.op == kCompiledOp,
                 .launches = launches},
                device.memory().live_bytes());
}

at::Tensor Make(const TensorType& type, FakeDevice& device) {
  return device.Empty(type, &MemoryByKind::activation_bytes);
}

}  // namespace

Tensors RunCustomOp(const Node& node, absl::Span<const at::Tensor> operands, FakeDevice& device) {
  const OpRule& rule = *node.rule;
  Tensors outputs, differentiable;
  for (const TensorType& type : rule.outputs) {
    outputs.push_back(Make(type, device));
    if (type.dtype.is_differentiable()) differentiable.push_back(outputs.back());
  }
  const at::Tensor internal = Make({DType::kBool, {rule.saved_bytes}}, device);
  const int64_t operand_bytes = SizeOf(operands);
  // A compiled block that returns one number reads its operands for that first, in two more
  // kernels.
  const bool reduces = node.op == kCompiledOp && outputs.back().dim() == 0;
  const int64_t written = CheckedSum(SizeOf(outputs), rule.saved_bytes);
  RecordKernel(node, rule.fwd_flop, CheckedSum(operand_bytes, reduces ? operand_bytes : 0, written),
               reduces ? 3 : 1, device);

  Tensors trained;
  std::ranges::copy_if(operands, std::back_inserter(trained), &at::Tensor::requires_grad);
  if (!c10::GradMode::is_enabled() || trained.empty() || differentiable.empty()) return outputs;

  std::vector<SavedTensorHooks::Unpack> saved;
  saved.reserve(rule.saved_operands.size() + rule.saved_outputs.size() + 1);
  for (int i : rule.saved_operands) saved.push_back(SavedTensorHooks::Save(operands[i]));
  for (int i : rule.saved_outputs) saved.push_back(SavedTensorHooks::Save(outputs[i]));
  if (rule.saved_bytes > 0) saved.push_back(SavedTensorHooks::Save(internal));
  std::vector<TensorType> gradient_types;
  for (const at::Tensor& operand : trained) gradient_types.push_back(TypeOf(operand));

  // In a compiled block, a weight's gradient is a sum over the rows in two more kernels.
  const auto is_weight = [&](const at::Tensor& x) { return x.dim() < outputs.front().dim(); };
  const bool sums_rows = node.op == kCompiledOp && std::ranges::any_of(trained, is_weight);

  const auto backward = [&node, &device, sums_rows, saved = std::move(saved),
                         gradient_types](const Tensors& incoming) mutable {
    Tensors unpacked, gradients;
    for (const SavedTensorHooks::Unpack& unpack : std::exchange(saved, {})) {
      unpacked.push_back(unpack());
    }
    for (const TensorType& type : gradient_types) {
      gradients.push_back(Make({type.dtype, type.shape}, device));
    }
    const int64_t read = CheckedSum(SizeOf(incoming), SizeOf(unpacked));
    RecordKernel(node, node.rule->bwd_flop,
                 CheckedSum(read, sums_rows ? read : 0, SizeOf(gradients)), sums_rows ? 3 : 1,
                 device);
    return gradients;
  };
  Tensors recorded = RecordFunction(trained, differentiable, backward);
  for (size_t i = 0, next = 0; i < outputs.size(); ++i) {
    if (rule.outputs[i].dtype.is_differentiable()) outputs[i] = std::move(recorded[next++]);
  }
  return outputs;
}

}  // namespace meshplan

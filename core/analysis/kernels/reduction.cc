#include <ATen/ExpandUtils.h>
#include <ATen/core/Reduction.h>

#include "core/analysis/kernels/meta.h"

namespace meshplan {
namespace {

Returned Extreme(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  TORCH_CHECK(input.numel() > 0, "the input is empty");
  return {input.new_empty({})};
}

// `mean` checks the same arguments, and has the same shape.
Returned Spread(const KernelCall& call) {
  const std::vector<int64_t> dims =
      call["dim"].isNone() ? std::vector<int64_t>() : call["dim"].toIntVector();
  return {call.Tensor("self").mean(dims, call.Bool("keepdim"))};
}

Returned SpreadAndMean(const KernelCall& call) { return {Spread(call)[0], Spread(call)[0]}; }

Returned Dot(const KernelCall& call) {
  const at::Tensor a = call.Tensor("self"), b = call.Tensor("tensor");
  TORCH_CHECK(a.dim() == 1 && a.sizes() == b.sizes() && a.dtype() == b.dtype(),
              "it needs two vectors of one size and dtype");
  return {a.new_empty({})};
}

Returned Histogram(const KernelCall& call) {
  TORCH_CHECK(call.Int("bins") > 0, "bins must be positive");
  return {call.Tensor("self").new_empty({call.Int("bins")})};
}

// An operand of three dimensions has a matrix for each group; `offs` cuts up one of two.
Returned GroupedMatmul(const KernelCall& call) {
  const at::Tensor a = call.Tensor("self"), b = call.Tensor("mat2"), offsets = call.Tensor("offs");
  const auto is_operand = [](const at::Tensor& x) { return x.dim() == 2 || x.dim() == 3; };
  TORCH_CHECK(is_operand(a) && is_operand(b) && a.size(-1) == b.size(-2) && a.dtype() == b.dtype(),
              "the operands ", a.sizes(), " and ", b.sizes(), " do not match");
  TORCH_CHECK(offsets.defined() == (a.dim() == 2 || b.dim() == 2),
              "offs is needed exactly if an operand has 2 dimensions");
  const int64_t groups = offsets.defined() ? offsets.numel() : a.size(0);
  TORCH_CHECK((a.dim() == 2 || a.size(0) == groups) && (b.dim() == 2 || b.size(0) == groups),
              "the operands must have ", groups, " groups");
  at::DimVector shape = {a.size(-2), b.size(-1)};
  if (a.dim() == b.dim()) shape.insert(shape.begin(), groups);
  return {
      a.new_empty(shape, call["out_dtype"].toOptional<at::ScalarType>().value_or(a.scalar_type()))};
}

at::Tensor Loss(const KernelCall& call, at::IntArrayRef terms) {
  const bool reduces = call.Int("reduction") != at::Reduction::None;
  return call.Tensor("self").new_empty(reduces ? at::IntArrayRef() : terms);
}

Returned ElementwiseLoss(const KernelCall& call) {
  return {Loss(call, at::infer_size(call.Tensor("self").sizes(), call.Tensor("target").sizes()))};
}

Returned SpatialNllLoss(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self"), target = call.Tensor("target");
  TORCH_CHECK(input.dim() == 4 && target.sizes() == input.select(1, 0).sizes(), "input ",
              input.sizes(), " and target ", target.sizes(), " do not match");
  TORCH_CHECK(target.scalar_type() == at::kLong, "target must be int64");
  return {Loss(call, target.sizes()), input.new_empty({})};
}

Returned LossBackward(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  return {input.new_empty(input.sizes())};
}

}  // namespace

std::vector<MetaKernel> ReductionKernels() {
  return {
      {"aten::max", Extreme},
      {"aten::min", Extreme},
      {"aten::var.correction", Spread},
      {"aten::std.correction", Spread},
      {"aten::var_mean.correction", SpreadAndMean},
      {"aten::std_mean.correction", SpreadAndMean},
      {"aten::dot", Dot},
      {"aten::histc", Histogram},
      {"aten::_grouped_mm", GroupedMatmul},
      {"aten::nll_loss2d_forward", SpatialNllLoss},
      {"aten::nll_loss2d_backward", LossBackward},
      {"aten::mse_loss_backward", LossBackward},
      {"aten::smooth_l1_loss_backward", LossBackward},
      {"aten::huber_loss", ElementwiseLoss},
      {"aten::huber_loss_backward", LossBackward},
      {"aten::binary_cross_entropy", ElementwiseLoss},
      {"aten::binary_cross_entropy_backward", LossBackward},
  };
}

}  // namespace meshplan

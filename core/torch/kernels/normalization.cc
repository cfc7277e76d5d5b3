#include <ATen/OpMathType.h>

#include <algorithm>

#include "core/base/checked.h"
#include "core/torch/kernels/meta.h"

namespace meshplan {
namespace {

// A result of a backward operator: contiguous, and undefined unless it is wanted.
at::Tensor Gradient(const KernelCall& call, int result, const at::Tensor& like) {
  return call.Wants(result) && like.defined() ? Contiguous(like) : at::Tensor();
}

void CheckParameters(const KernelCall& call, at::IntArrayRef shape) {
  TORCH_CHECK(call.Tensor("input").is_floating_point(), "input must be floating-point");
  for (const char* name : {"weight", "bias", "running_mean", "running_var"}) {
    if (!call.Has(name) || !call.Tensor(name).defined()) continue;
    TORCH_CHECK(call.Tensor(name).sizes() == shape, name, " must have the shape ", shape);
  }
}

// The CPU keeps means and deviations in half precision, unless the weight is wider.
at::ScalarType StatisticsType(const KernelCall& call) {
  const at::Tensor input = call.Tensor("input"), weight = call.Tensor("weight");
  const bool widens = call.on_cuda() || (weight.defined() && weight.dtype() != input.dtype());
  return widens ? at::toOpMathType(input.scalar_type()) : input.scalar_type();
}

// One number for each slice that is normalized.
at::Tensor LayerStatistic(const KernelCall& call) {
  const at::Tensor input = call.Tensor("input");
  const at::DimVector normalized = call.Ints("normalized_shape");
  const int64_t outer = input.dim() - std::ssize(normalized);
  TORCH_CHECK(!normalized.empty() && outer >= 0 && input.sizes().slice(outer).equals(normalized),
              "input ", input.sizes(), " does not end in ", at::IntArrayRef(normalized));
  CheckParameters(call, normalized);
  at::DimVector shape(input.sizes());
  std::fill(shape.begin() + outer, shape.end(), 1);
  return input.new_empty(shape, StatisticsType(call));
}

Returned LayerNorm(const KernelCall& call) {
  const at::Tensor input = call.Tensor("input").contiguous();
  return {input.new_empty(input.sizes()), LayerStatistic(call), LayerStatistic(call)};
}

Returned LayerNormBackward(const KernelCall& call) {
  return {Gradient(call, 0, call.Tensor("input")), Gradient(call, 1, call.Tensor("weight")),
          Gradient(call, 2, call.Tensor("bias"))};
}

Returned RmsNorm(const KernelCall& call) {
  const at::Tensor input = call.Tensor("input").contiguous();
  return {input.new_empty(input.sizes()), LayerStatistic(call)};
}

Returned RmsNormBackward(const KernelCall& call) {
  return {Gradient(call, 0, call.Tensor("input")), Gradient(call, 1, call.Tensor("weight"))};
}

Returned BatchNorm(const KernelCall& call) {
  const at::Tensor input = call.Tensor("input");
  CheckParameters(call, {input.size(1)});
  const int64_t size = call.Bool("training") || call.on_cuda() ? input.size(1) : 0;
  const at::ScalarType dtype = StatisticsType(call);
  return {InSuggestedFormat(input), input.new_empty({size}, dtype), input.new_empty({size}, dtype)};
}

Returned GroupNorm(const KernelCall& call) {
  const at::Tensor input = call.Tensor("input");
  const int64_t batch = call.Int("N"), channels = call.Int("C"), groups = call.Int("group");
  TORCH_CHECK(groups > 0 && channels % groups == 0 &&
                  input.numel() == CheckedProduct(batch, channels, call.Int("HxW")),
              "input ", input.sizes(), " does not divide into ", groups, " groups");
  CheckParameters(call, {channels});
  const at::ScalarType dtype = call.on_cuda() ? input.scalar_type() : StatisticsType(call);
  return {InSuggestedFormat(input), input.new_empty({batch, groups}, dtype),
          input.new_empty({batch, groups}, dtype)};
}

// Of batch norm and group norm, whose weight and bias have one element for each channel.
Returned ChannelNormBackward(const KernelCall& call) {
  const at::Tensor input = call.Tensor("input"), weight = call.Tensor("weight");
  const auto per_channel = [&](int result) {
    if (!call.Wants(result)) return at::Tensor();
    return (weight.defined() ? weight : input).new_empty({input.size(1)});
  };
  return {call.Wants(0) ? InSuggestedFormat(input) : at::Tensor(), per_channel(1), per_channel(2)};
}

// The weight, and the norms of `v`.
Returned WeightNorm(const KernelCall& call) {
  const at::Tensor g = call.Tensor("g");
  return {Contiguous(call.Tensor("v")), g.new_empty(g.sizes(), at::toOpMathType(g.scalar_type()))};
}

Returned WeightNormBackward(const KernelCall& call) {
  return {Contiguous(call.Tensor("saved_v")), Contiguous(call.Tensor("saved_g"))};
}

}  // namespace

std::vector<MetaKernel> NormalizationKernels() {
  return {
      {"aten::native_layer_norm", LayerNorm},
      {"aten::native_layer_norm_backward", LayerNormBackward},
      {"aten::_fused_rms_norm", RmsNorm},
      {"aten::_fused_rms_norm_backward", RmsNormBackward},
      {"aten::native_batch_norm", BatchNorm},
      {"aten::native_batch_norm_backward", ChannelNormBackward},
      {"aten::native_group_norm", GroupNorm},
      {"aten::native_group_norm_backward", ChannelNormBackward},
      {"aten::_weight_norm_interface", WeightNorm},
      {"aten::_weight_norm_interface_backward", WeightNormBackward},
  };
}

}  // namespace meshplan

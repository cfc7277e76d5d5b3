#include "core/torch/kernels/meta.h"

namespace meshplan {
namespace {

Returned OneNumber(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  TORCH_CHECK(input.numel() > 0, "the input is empty");
  return {input.new_empty({})};
}

// `sum` checks the same arguments, and has the same type.
Returned LikeSum(const KernelCall& call) {
  const bool has_dims = call.Has("dim") && !call["dim"].isNone();
  return {call.Tensor("self").sum(
      has_dims ? call.Ints("dim") : at::DimVector(), call.Has("keepdim") && call.Bool("keepdim"),
      call.Has("dtype") ? call["dtype"].toOptional<at::ScalarType>() : std::nullopt)};
}

Returned CountNonzero(const KernelCall& call) {
  return {call.Tensor("self").sum(call.Ints("dim"), /*keepdim=*/false, at::kLong)};
}

// The element of a rank along one dimension, and its index.
Returned OrderStatistic(const KernelCall& call) {
  const auto [values, indices] = call.Tensor("self").max(call.Int("dim"), call.Bool("keepdim"));
  return {values, indices};
}

// Its caller has made the results.
Returned RunningExtreme(const KernelCall&) { return {}; }

Returned SpreadAndMean(const KernelCall& call) { return {LikeSum(call)[0], LikeSum(call)[0]}; }

Returned Histogram(const KernelCall& call) {
  TORCH_CHECK(call.Int("bins") > 0, "bins must be positive");
  return {call.Tensor("self").new_empty({call.Int("bins")})};
}

}  // namespace

std::vector<MetaKernel> ReductionKernels() {
  return {
      {"aten::max", OneNumber},
      {"aten::min", OneNumber},
      {"aten::median", OneNumber},
      {"aten::median.dim", OrderStatistic},
      {"aten::nanmedian.dim", OrderStatistic},
      {"aten::kthvalue", OrderStatistic},
      {"aten::mode", OrderStatistic},
      {"aten::trace", OneNumber},
      {"aten::var.correction", LikeSum},
      {"aten::std.correction", LikeSum},
      {"aten::var_mean.correction", SpreadAndMean},
      {"aten::std_mean.correction", SpreadAndMean},
      {"aten::nansum", LikeSum},
      {"aten::prod", LikeSum},
      {"aten::count_nonzero.dim_IntList", CountNonzero},
      {"aten::_logcumsumexp", ContiguousSelf},
      {"aten::_cummax_helper", RunningExtreme},
      {"aten::_cummin_helper", RunningExtreme},
      {"aten::histc", Histogram},
  };
}

}  // namespace meshplan

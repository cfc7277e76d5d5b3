#include "core/torch/ops/pointwise.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <string_view>

#include "absl/strings/strip.h"

namespace meshplan {
namespace {

// They, or some of their overloads, lack PyTorch's tag. A row covers the op's in-place form and its
// backward too.
constexpr std::string_view kUntagged[] = {
    "__and__",
    "__iand__",
    "__ior__",
    "__ixor__",
    "__or__",
    "__xor__",
    "absolute",
    "alpha_dropout",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "celu",
    "complex",
    "divide",
    "dropout",
    "elu",
    "fix",
    "floor_divide",
    "gelu",
    "greater",
    "greater_equal",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "isclose",
    "isfinite",
    "isreal",
    "leaky_relu",
    "less",
    "less_equal",
    "log_sigmoid",
    "masked_fill",
    "mish",
    "multiply",
    "negative",
    "not_equal",
    "polar",
    "relu6",
    "rsub",
    "selu",
    "softplus",
    "softshrink",
    "special_digamma",
    "special_erf",
    "special_erfc",
    "special_erfinv",
    "special_exp2",
    "special_expit",
    "special_expm1",
    "special_gammainc",
    "special_gammaincc",
    "special_gammaln",
    "special_i0",
    "special_log1p",
    "special_logit",
    "special_multigammaln",
    "special_ndtr",
    "special_polygamma",
    "special_psi",
    "special_round",
    "special_sinc",
    "special_xlogy",
    "square",
    "subtract",
    "threshold",
    "true_divide",
    "where",
};

}  // namespace

bool IsPointwise(const c10::OperatorHandle& op) {
  if (op.hasTag(at::Tag::pointwise)) return true;
  std::string_view name = op.schema().name();
  if (!absl::ConsumePrefix(&name, "aten::")) return false;
  if (!name.ends_with("__")) absl::ConsumeSuffix(&name, "_");
  absl::ConsumeSuffix(&name, "_backward");
  return std::ranges::find(kUntagged, name) != std::end(kUntagged);
}

}  // namespace meshplan

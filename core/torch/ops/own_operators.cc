// The client's _own_operators.py runs these and documents them. A plan's peak holds only while the
// two allocate and free alike, so change them together.

#include "core/torch/ops/own_operators.h"

#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/searchsorted.h>
#include <torch/library.h>

#include <limits>
#include <optional>

#include "absl/base/call_once.h"

namespace meshplan {
namespace {

at::Tensor RoutedLinear(const at::Tensor& input, const at::Tensor& weight,
                        const at::Tensor& experts, const std::optional<at::Tensor>& gates) {
  TORCH_CHECK(
      weight.dim() == 3 && experts.dim() == 2 && experts.numel() > 0 &&
          (input.dim() == 2 || input.dim() == 3) &&
          input.sizes().slice(0, input.dim() - 1) == experts.sizes().slice(0, input.dim() - 1),
      "input ", input.sizes(), ", weight ", weight.sizes(), " and experts ", experts.sizes(),
      " do not match");
  const auto [chosen, order] = experts.flatten().sort();
  const at::Tensor ends = at::searchsorted(chosen, at::arange(weight.size(0), chosen.options()),
                                           /*out_int32=*/true, /*right=*/true);
  const at::Tensor sources = input.dim() == 2 ? order.floor_divide(experts.size(1)) : order;
  at::Tensor rows = input.flatten(0, -2).index_select(0, sources).to(weight.scalar_type());
  rows = at::_grouped_mm(rows, weight, ends);
  rows = rows.index_select(0, order.argsort()).unflatten(0, experts.sizes());
  return gates ? rows.mul(gates->unsqueeze(-1)).sum(1).to(weight.scalar_type()) : rows;
}

at::Tensor CausalAttention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                           int64_t part, double dropout_p, std::optional<double> scale,
                           bool enable_gqa) {
  const int64_t rows = query.size(-2), keys = key.size(-2);
  TORCH_CHECK(part >= 0 && rows > 0 && part < keys / rows, "the keys have no part ", part);
  const int64_t end = (part + 1) * rows;
  const auto attend = [&](const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                          const std::optional<at::Tensor>& mask) {
    return at::scaled_dot_product_attention(q, k, v, mask, dropout_p, false, scale, enable_gqa);
  };
  // LibTorch cannot ask for a mask that is aligned to the last key. It changes nothing that is
  // saved.
  if (query.is_cuda()) return attend(query, key.narrow(-2, 0, end), value.narrow(-2, 0, end), {});
  const at::Tensor line = query.new_zeros({rows + keys});
  line.slice(0, end).fill_(-std::numeric_limits<double>::infinity());
  return attend(query.flip(-2), key, value, line.as_strided({rows, keys}, {1, 1})).flip(-2);
}

void Register() {
  static auto& library =
      *new torch::Library(torch::Library::DEF, "meshplan", std::nullopt, __FILE__, __LINE__);
  library.def(
      "routed_linear(Tensor input, Tensor weight, Tensor experts, Tensor? gates=None) -> Tensor",
      RoutedLinear);
  library.def(
      "causal_attention(Tensor query, Tensor key, Tensor value, int part, float dropout_p, "
      "float? scale, bool enable_gqa) -> Tensor",
      CausalAttention);
  // It has no kernel: a simulation follows the node's backward.
  library.def("with_backward(Tensor[] values, Tensor[] sources, Tensor[] saved) -> Tensor[]");
}

}  // namespace

void RegisterOwnOperators() {
  static absl::once_flag once;
  absl::call_once(once, Register);
}

}  // namespace meshplan

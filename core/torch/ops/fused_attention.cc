#include "core/torch/ops/fused_attention.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include <optional>
#include <string_view>
#include <tuple>

namespace meshplan {
namespace {

using at::Tensor;

Tensor WithDenseLines(const Tensor& x) { return x.stride(3) == 1 ? x : x.contiguous(); }

Tensor AsWide(const Tensor& x, const Tensor& key) {
  return x.size(3) == key.size(3) ? x : at::constant_pad_nd(x, {0, key.size(3) - x.size(3)});
}

Tensor Narrowed(const Tensor& x, int64_t width) {
  return x.size(3) == width ? x : x.narrow(3, 0, width);
}

template <typename Results>
std::tuple<Tensor, Tensor> FirstTwo(const Results& results) {
  return {std::get<0>(results), std::get<1>(results)};
}

std::tuple<Tensor, Tensor> FusedForward(const Tensor& query, const Tensor& key, const Tensor& value,
                                        bool is_causal, std::optional<double> scale,
                                        std::string_view kernel) {
  if (query.numel() == 0 || key.numel() == 0) {
    return {
        query.new_zeros({query.size(0), query.size(1), query.size(2), value.size(3)}),
        query.new_full(query.sizes().slice(0, 3), -1e30, at::toOpMathType(query.scalar_type()))};
  }
  const Tensor q = WithDenseLines(query), k = WithDenseLines(key), v = WithDenseLines(value);
  if (q.is_cuda() && kernel == "cudnn") {
    const auto [out, logsumexp] = FirstTwo(
        at::_scaled_dot_product_cudnn_attention(q, k, v, {}, true, 0, is_causal, false, scale));
    return {out, logsumexp.squeeze(3)};
  }
  const Tensor wide = AsWide(v, k);
  const auto [out, logsumexp] = q.is_cuda() ? FirstTwo(at::_scaled_dot_product_flash_attention(
                                                  q, k, wide, 0, is_causal, false, scale))
                                            : at::_scaled_dot_product_flash_attention_for_cpu(
                                                  q, k, wide, 0, is_causal, {}, scale);
  return {Narrowed(out, v.size(3)), logsumexp};
}

std::tuple<Tensor, Tensor, Tensor> FusedBackward(const Tensor& gradient, const Tensor& out,
                                                 const Tensor& logsumexp, const Tensor& query,
                                                 const Tensor& key, const Tensor& value,
                                                 bool is_causal, std::optional<double> scale,
                                                 std::string_view kernel) {
  if (query.numel() == 0 || key.numel() == 0)
    return {at::zeros_like(query), at::zeros_like(key), at::zeros_like(value)};
  const Tensor q = WithDenseLines(query), k = WithDenseLines(key), v = WithDenseLines(value), none;
  const Tensor sums = q.is_cuda() ? logsumexp.contiguous() : logsumexp;
  const Tensor seed = q.is_cuda() ? q.new_empty({}, at::kLong) : none;
  if (q.is_cuda() && kernel == "cudnn") {
    return at::_scaled_dot_product_cudnn_attention_backward(
        gradient, q, k, v, out, sums.unsqueeze(3), seed, seed, none, none, none, q.size(2),
        k.size(2), 0, is_causal, scale);
  }
  const Tensor given = AsWide(gradient, k), wide = AsWide(v, k), result = AsWide(out, k);
  const auto [of_query, of_key, of_value] =
      q.is_cuda() ? at::_scaled_dot_product_flash_attention_backward(
                        given, q, k, wide, result, sums, none, none, q.size(2), k.size(2), 0,
                        is_causal, q.new_empty({2}, at::kUInt64), seed, scale)
                  : at::_scaled_dot_product_flash_attention_for_cpu_backward(
                        given, q, k, wide, result, sums, 0, is_causal, {}, scale);
  return {of_query, of_key, Narrowed(of_value, v.size(3))};
}

}  // namespace

void DefineFusedAttention(torch::Library& library) {
  library.def(
      "fused_attention(Tensor query, Tensor key, Tensor value, bool is_causal, float? scale, "
      "str kernel) -> (Tensor, Tensor)",
      FusedForward);
  library.def(
      "fused_attention_backward(Tensor gradient, Tensor out, Tensor logsumexp, Tensor query, "
      "Tensor key, Tensor value, bool is_causal, float? scale, str kernel) "
      "-> (Tensor, Tensor, Tensor)",
      FusedBackward);
}

}  // namespace meshplan

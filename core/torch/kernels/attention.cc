#include <ATen/ExpandUtils.h>
#include <ATen/OpMathType.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/empty_like.h>

#include "core/base/checked.h"
#include "core/torch/kernels/meta.h"

namespace meshplan {
namespace {

// Query, key and value are [batch, heads, sequence, width].
struct Operands {
  at::Tensor query, key, value;

  bool AreDense() const {
    return query.dim() == 4 && key.dim() == 4 && value.dim() == 4 && query.numel() > 0 &&
           key.numel() > 0 && query.size(0) == key.size(0) && query.size(3) == key.size(3) &&
           key.sizes().slice(0, 3) == value.sizes().slice(0, 3) && query.size(1) % key.size(1) == 0;
  }
  bool AreGrouped() const { return query.size(1) != key.size(1); }
};

Operands CheckedOperands(const KernelCall& call) {
  Operands in = {call.Tensor("query"), call.Tensor("key"), call.Tensor("value")};
  TORCH_CHECK(in.AreDense(), "query ", in.query.sizes(), ", key ", in.key.sizes(), " and value ",
              in.value.sizes(), " do not match");
  TORCH_CHECK(in.query.is_floating_point() && in.key.dtype() == in.query.dtype() &&
                  in.value.dtype() == in.query.dtype(),
              "query, key and value must have one floating-point dtype");
  return in;
}

// Of this shape, but with the sequence outside the heads in memory.
at::Tensor SequenceMajor(const at::Tensor& like, int64_t width) {
  return like.new_empty({like.size(0), like.size(2), like.size(1), width}).transpose(1, 2);
}

at::Tensor SequenceMajor(const at::Tensor& like) { return SequenceMajor(like, like.size(3)); }

Returned CpuFlash(const KernelCall& call) {
  const at::Tensor query = CheckedOperands(call).query;
  const at::ScalarType dtype = at::toOpMathType(query.scalar_type());
  const at::Tensor logsumexp =
      query.new_empty({query.size(0), query.size(2), query.size(1)}, dtype);
  return {at::empty_like(query), logsumexp.transpose(1, 2)};
}

Returned CpuFlashBackward(const KernelCall& call) {
  const auto [query, key, value] = CheckedOperands(call);
  const at::Tensor kernels_copy = call.Tensor("grad_out").transpose(1, 2).contiguous();
  return {SequenceMajor(query), SequenceMajor(key), SequenceMajor(value)};
}

// The other results are a few bytes for dropout.
Returned WithFlashState(const at::Tensor& out, const at::Tensor& logsumexp, const at::Tensor& key) {
  return {out,
          logsumexp,
          at::Tensor(),
          at::Tensor(),
          out.size(2),
          key.size(2),
          out.new_empty({2}, at::kUInt64),
          out.new_empty({}, at::kUInt64),
          out.new_empty({0})};
}

Returned Flash(const KernelCall& call) {
  const auto [query, key, value] = CheckedOperands(call);
  const at::Tensor out = at::empty_like(query);
  return WithFlashState(out, query.new_empty(query.sizes().slice(0, 3), at::kFloat), key);
}

// Its result has the order of the query's dimensions, and its logarithms have a fourth.
Returned Cudnn(const KernelCall& call) {
  const auto [query, key, value] = CheckedOperands(call);
  const at::DimVector shape = {query.size(0), query.size(1), query.size(2), value.size(3)};
  return WithFlashState(
      query.new_empty_strided(shape, at::infer_dense_strides(shape, query.strides())),
      query.new_empty({shape[0], shape[1], shape[2], 1}, at::kFloat), key);
}

Returned FlashBackward(const KernelCall& call) {
  const auto [query, key, value] = CheckedOperands(call);
  return {at::empty_like(query), at::empty_like(key), at::empty_like(value)};
}

Returned Masked(const KernelCall& call) {
  const auto [query, key, value] = CheckedOperands(call);
  const auto fits = [&](const char* name, at::ScalarType dtype, int64_t length) {
    const at::Tensor given = call.Tensor(name);
    return given.dim() == 2 && given.scalar_type() == dtype && given.size(1) == length &&
           (given.size(0) == 1 || given.size(0) == query.size(0));
  };
  const bool has_groups = call.Tensor("groups").defined();
  TORCH_CHECK(fits("first", at::kInt, query.size(2)) && fits("end", at::kInt, query.size(2)),
              "first and end must be int32 for each query");
  TORCH_CHECK(call.Tensor("keys").defined()
                  ? fits("keys", has_groups ? at::kLong : at::kBool, key.size(2)) &&
                        (!has_groups || fits("groups", at::kLong, query.size(2)))
                  : !has_groups,
              "keys must be bool for each key, or with groups both must be int64");
  if (call.Has("terms")) {
    const at::DimVector scores = {query.size(0), query.size(1), query.size(2), key.size(2)};
    ForEachTensor({call["terms"]}, [&](const at::Tensor& term) {
      TORCH_CHECK(term.dim() == 4 && at::is_expandable_to(term.sizes(), scores), "a term of ",
                  term.sizes(), " does not fit scores of ", scores);
    });
  }
  return {SequenceMajor(query, value.size(3)),
          query.new_empty(query.sizes().slice(0, 3), at::toOpMathType(query.scalar_type()))};
}

Returned Efficient(const KernelCall& call) {
  const auto [query, key, value] = CheckedOperands(call);
  const int64_t rows = call.Bool("compute_log_sumexp") ? RoundUp(query.size(2), 32) : 0;
  return {SequenceMajor(query, value.size(3)),
          query.new_empty({query.size(0), query.size(1), rows}, at::kFloat),
          query.new_empty({}, at::kLong), query.new_empty({}, at::kLong)};
}

Returned EfficientBackward(const KernelCall& call) {
  const auto [query, key, value] = CheckedOperands(call);
  at::Tensor bias_gradient;
  if (const at::Tensor bias = call.Tensor("attn_bias");
      bias.defined() && call.Wants(3, "grad_input_mask")) {
    const int64_t keys = bias.size(-1);
    at::DimVector padded(bias.sizes());
    padded.back() = RoundUp(keys, 16);
    bias_gradient = bias.new_empty(padded).narrow(-1, 0, keys);
  }
  return {SequenceMajor(query), SequenceMajor(key), SequenceMajor(value), bias_gradient};
}

// The conditions of PyTorch's cuda/sdp_utils.cpp. Where that prefers cuDNN, as on Hopper, the
// tensors saved are those of flash attention.
at::SDPBackend ChooseOnCuda(const Operands& in, const at::Tensor& mask, bool is_causal,
                            bool enable_gqa) {
  const auto& [query, key, value] = in;
  if (!in.AreDense() || query.stride(3) != 1 || key.stride(3) != 1 || value.stride(3) != 1) {
    return at::SDPBackend::math;
  }
  const bool is_half = at::isReducedFloatingType(query.scalar_type());
  const int64_t width = query.size(3);
  if (is_half && !mask.defined() && width == value.size(3) && width <= 256 &&
      (enable_gqa || !in.AreGrouped()) && (!is_causal || query.size(2) == key.size(2))) {
    return at::SDPBackend::flash_attention;
  }
  const int64_t alignment = is_half ? 8 : 4;
  if ((is_half || query.scalar_type() == at::kFloat) && !in.AreGrouped() &&
      width % alignment == 0 && value.size(3) % alignment == 0 &&
      (!mask.defined() || (mask.dim() > 0 && mask.stride(-1) == 1))) {
    return at::SDPBackend::efficient_attention;
  }
  return at::SDPBackend::math;
}

}  // namespace

std::vector<MetaKernel> AttentionKernels() {
  return {
      {"aten::_scaled_dot_product_flash_attention_for_cpu", CpuFlash},
      {"aten::_scaled_dot_product_flash_attention_for_cpu_backward", CpuFlashBackward},
      {"aten::_scaled_dot_product_flash_attention", Flash},
      {"aten::_scaled_dot_product_flash_attention_backward", FlashBackward},
      {"aten::_scaled_dot_product_cudnn_attention", Cudnn},
      {"aten::_scaled_dot_product_cudnn_attention_backward", FlashBackward},
      {"meshplan::masked_attention", Masked},
      {"meshplan::masked_attention.checked", Masked},
      {"meshplan::masked_attention_backward.checked", FlashBackward},
      {"meshplan::masked_attention.scored", Masked},
      {"meshplan::masked_attention_backward", FlashBackward},
      {"meshplan::masked_attention_backward.scored", FlashBackward},
      {"aten::_scaled_dot_product_efficient_attention", Efficient},
      {"aten::_scaled_dot_product_efficient_attention_backward", EfficientBackward},
  };
}

void InstallCudaAttentionChoice() {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(
      [](const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
         const std::optional<at::Tensor>& mask, double /*dropout_p*/, bool is_causal,
         std::optional<double> /*scale*/, bool enable_gqa) {
        return static_cast<int64_t>(
            ChooseOnCuda({query, key, value}, mask.value_or(at::Tensor()), is_causal, enable_gqa));
      });
}

}  // namespace meshplan

#include "core/analysis/kernels/cost.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "core/analysis/checked.h"
#include "core/analysis/torch_types.h"

namespace meshplan {
namespace {

// What a call's arguments, or its results, come to.
struct Footprint {
  int64_t bytes = 0;
  at::Tensor largest;

  explicit Footprint(c10::ArrayRef<c10::IValue> values) {
    ForEachTensor(values, [&](const at::Tensor& tensor) {
      int64_t distinct = tensor.numel();  // A broadcast element is fetched once.
      for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
        if (tensor.stride(dim) == 0 && distinct > 0) distinct /= tensor.size(dim);
      }
      bytes = CheckedSum(bytes, CheckedProduct(distinct, tensor.element_size()));
      if (!largest.defined() || tensor.numel() > largest.numel()) largest = tensor;
    });
  }

  int64_t elements() const { return largest.defined() ? largest.numel() : 0; }
};

// Corrects a kernel that is first taken to read all its arguments, to write all its results, and to
// compute nothing.
using Correction = void (*)(const KernelCall& call, const Footprint& read, const Footprint& written,
                            Kernel& kernel);

void Arithmetic(const KernelCall&, const Footprint& read, const Footprint& written,
                Kernel& kernel) {
  kernel.flop = std::max(read.elements(), written.elements());
}

void Copy(const KernelCall&, const Footprint&, const Footprint&, Kernel&) {}

// It reads no more than it writes.
void Select(const KernelCall&, const Footprint& read, const Footprint& written, Kernel& kernel) {
  kernel.bytes = std::min(read.bytes, written.bytes) + written.bytes;
}

void Fill(const KernelCall&, const Footprint&, const Footprint& written, Kernel& kernel) {
  kernel.bytes = written.bytes;
}

// It reads its source, and overwrites `self`.
void Overwrite(const KernelCall&, const Footprint& read, const Footprint&, Kernel& kernel) {
  kernel.bytes = read.bytes;
}

// It reads one element for each target.
void NllLoss(const KernelCall& call, const Footprint&, const Footprint&, Kernel& kernel) {
  const at::Tensor target = call.Tensor("target");
  kernel.flop = target.numel();
  kernel.bytes = target.numel() * (target.element_size() + call.Tensor("self").element_size());
}

// Of the product of the arguments at this position and the next.
template <int kLeft>
void Matmul(const KernelCall& call, const Footprint&, const Footprint& written, Kernel& kernel) {
  const c10::ArrayRef<c10::IValue> args = call.args();
  const at::Tensor& left = args[kLeft].toTensor();
  kernel.dtype = DTypeOf(left.scalar_type());
  kernel.depth = left.size(-1);
  kernel.outputs = written.elements();
  kernel.flop = CheckedProduct(2, kernel.outputs, kernel.depth);
}

void GroupedMatmul(const KernelCall& call, const Footprint& read, const Footprint& written,
                   Kernel& kernel) {
  Matmul<0>(call, read, written, kernel);
  if (call.Tensor("self").dim() == 2 && call.Tensor("mat2").dim() == 2) {
    // The groups share out the summed dimension.
    const int64_t groups = std::max<int64_t>(written.largest.size(0), 1);
    kernel.flop /= groups;
    kernel.depth /= groups;
  }
}

// Each element of the strided side meets one slice of the weight.
void CountConvolution(const KernelCall& call, const at::Tensor& output, int passes,
                      Kernel& kernel) {
  const at::Tensor weight = call.Tensor("weight");
  const at::Tensor strided = call.Bool("transposed") ? call.Tensor("input") : output;
  kernel.depth = weight.numel() / weight.size(0);
  kernel.outputs = strided.numel();
  kernel.flop = CheckedProduct(2, kernel.outputs, kernel.depth, passes);
}

void Convolution(const KernelCall& call, const Footprint&, const Footprint& written,
                 Kernel& kernel) {
  CountConvolution(call, written.largest, 1, kernel);
}

void ConvolutionBackward(const KernelCall& call, const Footprint&, const Footprint&,
                         Kernel& kernel) {
  CountConvolution(call, call.Tensor("grad_output"), call.Wants(0) + call.Wants(1), kernel);
}

// Each step of each row meets both weights, which follow the input among the arguments.
template <int kPasses>
void LstmLayer(const KernelCall& call, const Footprint&, const Footprint&, Kernel& kernel) {
  const at::Tensor input = call.Tensor("input");
  const at::Tensor of_input = call.args()[1].toTensor(), of_state = call.args()[2].toTensor();
  kernel.dtype = DTypeOf(input.scalar_type());
  kernel.depth = of_input.size(1) + of_state.size(1);
  kernel.outputs = CheckedProduct(input.size(1), of_input.size(0));  // The steps run in turn.
  kernel.flop = CheckedProduct(2, input.size(0), kernel.outputs, kernel.depth, kPasses);
}

// Forward has two products. Backward has four, and computes the scores again.
template <int kProducts>
void Attention(const KernelCall& call, const Footprint&, const Footprint&, Kernel& kernel) {
  const at::Tensor query = call.Tensor("query"), value = call.Tensor("value");
  kernel.dtype = DTypeOf(query.scalar_type());
  kernel.depth = value.size(2);
  kernel.causal = call.Bool("is_causal");
  kernel.flop = CheckedProduct(kProducts, query.size(0), query.size(1), query.size(2), kernel.depth,
                               query.size(3) + value.size(3));
}

struct CostRule {
  Correction correct = Arithmetic;  // Null if no kernel runs.
  Kernel::Kind kind = Kernel::kOther;
};

CostRule CostRuleFor(const KernelCall& call) {
  static const auto& rules = *new absl::flat_hash_map<std::string_view, CostRule>{
      {"aten::mm", {Matmul<0>, Kernel::kMatmul}},
      {"aten::bmm", {Matmul<0>, Kernel::kMatmul}},
      {"aten::mv", {Matmul<0>, Kernel::kMatmul}},
      {"aten::dot", {Matmul<0>, Kernel::kMatmul}},
      {"aten::vdot", {Matmul<0>, Kernel::kMatmul}},
      {"aten::addmm", {Matmul<1>, Kernel::kMatmul}},
      {"aten::addmm_", {Matmul<1>, Kernel::kMatmul}},
      {"aten::addmv", {Matmul<1>, Kernel::kMatmul}},
      {"aten::baddbmm", {Matmul<1>, Kernel::kMatmul}},
      {"aten::baddbmm_", {Matmul<1>, Kernel::kMatmul}},
      {"aten::_addmm_activation", {Matmul<1>, Kernel::kMatmul}},
      {"aten::_grouped_mm", {GroupedMatmul, Kernel::kMatmul}},
      {"aten::convolution", {Convolution, Kernel::kMatmul}},
      {"aten::convolution_backward", {ConvolutionBackward, Kernel::kMatmul}},
      {"aten::mkldnn_rnn_layer", {LstmLayer<1>, Kernel::kMatmul}},
      {"aten::mkldnn_rnn_layer_backward", {LstmLayer<2>, Kernel::kMatmul}},

      {"aten::_scaled_dot_product_flash_attention_for_cpu", {Attention<2>, Kernel::kAttention}},
      {"aten::_scaled_dot_product_flash_attention", {Attention<2>, Kernel::kAttention}},
      {"aten::_scaled_dot_product_efficient_attention", {Attention<2>, Kernel::kAttention}},
      {"aten::_scaled_dot_product_flash_attention_for_cpu_backward",
       {Attention<5>, Kernel::kAttention}},
      {"aten::_scaled_dot_product_flash_attention_backward", {Attention<5>, Kernel::kAttention}},
      {"aten::_scaled_dot_product_efficient_attention_backward",
       {Attention<5>, Kernel::kAttention}},

      {"aten::nll_loss_forward", {NllLoss}},
      {"aten::nll_loss2d_forward", {NllLoss}},

      {"aten::_to_copy", {Copy}},
      {"aten::cat", {Copy}},
      {"aten::clone", {Copy}},
      {"aten::constant_pad_nd", {Copy}},
      {"aten::im2col", {Copy}},
      {"aten::flip", {Copy}},
      {"aten::lift_fresh_copy", {Copy}},
      {"aten::repeat", {Copy}},
      {"aten::roll", {Copy}},
      {"aten::select_backward", {Copy}},
      {"aten::select_scatter", {Copy}},
      {"aten::slice_backward", {Copy}},
      {"aten::slice_scatter", {Copy}},
      {"aten::stack", {Copy}},
      {"aten::tril", {Copy}},
      {"aten::triu", {Copy}},
      {"aten::copy", {Select}},
      {"aten::copy_", {Overwrite}},

      {"aten::embedding", {Select}},
      {"aten::gather", {Select}},
      {"aten::index", {Select}},
      {"aten::index_select", {Select}},
      {"aten::take", {Select}},

      {"aten::arange", {Fill}},
      {"aten::fill", {Fill}},
      {"aten::fill_", {Fill}},
      {"aten::full", {Fill}},
      {"aten::full_like", {Fill}},
      {"aten::new_full", {Fill}},
      {"aten::new_ones", {Fill}},
      {"aten::new_zeros", {Fill}},
      {"aten::nll_loss_backward", {Fill}},
      {"aten::nll_loss2d_backward", {Fill}},
      {"aten::ones", {Fill}},
      {"aten::ones_like", {Fill}},
      {"aten::scalar_tensor", {Fill}},
      {"aten::zero_", {Fill}},
      {"aten::zeros", {Fill}},
      {"aten::zeros_like", {Fill}},

      {"aten::empty", {nullptr}},
      {"aten::empty_like", {nullptr}},
      {"aten::empty_permuted", {nullptr}},
      {"aten::empty_strided", {nullptr}},
      {"aten::new_empty", {nullptr}},
      {"aten::new_empty_strided", {nullptr}},
  };
  const auto found = rules.find(call.schema().name());
  return found == rules.end() ? CostRule() : found->second;
}

// By storages, since schemas do not mark all views: `_unsafe_view`'s does not.
bool ReturnsOnlyViews(const KernelCall& call, c10::ArrayRef<c10::IValue> results) {
  if (call.schema().is_mutable()) return call.op().hasTag(at::Tag::inplace_view);
  bool all = true;
  ForEachTensor(results, [&](const at::Tensor& result) {
    bool is_view = false;
    ForEachTensor(call.args(), [&](const at::Tensor& arg) {
      is_view |= result.storage().is_alias_of(arg.storage());
    });
    all &= is_view;
  });
  return all;
}

}  // namespace

Kernel::Kind KindOf(const KernelCall& call) { return CostRuleFor(call).kind; }

std::optional<Kernel> CostOf(const KernelCall& call, c10::ArrayRef<c10::IValue> results) {
  const CostRule rule = CostRuleFor(call);
  if (rule.correct == nullptr || ReturnsOnlyViews(call, results)) return std::nullopt;
  const Footprint read(call.args()), written(results);
  if (!written.largest.defined()) return std::nullopt;
  Kernel kernel = {.kind = rule.kind,
                   .dtype = DTypeOf(written.largest.scalar_type()),
                   .bytes = CheckedSum(read.bytes, written.bytes)};
  rule.correct(call, read, written, kernel);
  return kernel;
}

int64_t ScratchBytes(const KernelCall& call) {
  const std::string& name = call.schema().name();
  if (name == "aten::convolution_backward") {
    const at::Tensor gradient = call.Tensor("grad_output");
    return gradient.is_non_overlapping_and_dense()
               ? 0
               : CheckedProduct(gradient.numel(), gradient.element_size());
  }
  if (name != "aten::mm" && name != "aten::addmm") return 0;
  int64_t bytes = 0;
  for (const at::Tensor& x :
       {call.Tensor(name == "aten::mm" ? "self" : "mat1"), call.Tensor("mat2")}) {
    if (x.dim() != 2 || x.is_non_overlapping_and_dense()) continue;
    const auto has_lines = [&](int dim) {
      return x.stride(dim) == 1 && x.stride(1 - dim) >= x.size(dim);
    };
    if (!has_lines(0) && !has_lines(1)) {
      bytes = CheckedSum(bytes, CheckedProduct(x.numel(), x.element_size()));
    }
  }
  return bytes;
}

bool DrawsRandomNumbers(const KernelCall& call) {
  return call.op().hasTag(at::Tag::nondeterministic_seeded) &&
         (!call.Has("dropout_p") || call["dropout_p"].toDouble() > 0);
}

}  // namespace meshplan

#include "core/torch/kernels/cost.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "core/base/checked.h"
#include "core/graph/graph.h"
#include "core/torch/ops/torch_types.h"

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

using Family = Kernel::Family;

bool IsChannelsLast(const at::Tensor& tensor) {
  return tensor.suggest_memory_format() != at::MemoryFormat::Contiguous;
}

// The dimension of more than one element whose stride is least, or -1.
int64_t InnermostDim(const at::Tensor& tensor) {
  int64_t found = -1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) < 2 || tensor.stride(dim) == 0) continue;
    if (found < 0 || tensor.stride(dim) < tensor.stride(found)) found = dim;
  }
  return found;
}

// TensorIterator halves a kernel until its offsets fit in 32 bits. Those count a slice's gaps too.
int IteratorLaunches(const at::Tensor& tensor) {
  double span = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    span += (tensor.size(dim) - 1.0) * tensor.stride(dim);
  }
  const double parts =
      std::ceil(std::max(span, 1.0 * tensor.numel()) * tensor.element_size() / 0x1p31);
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::clamp(parts, 1.0, 1024.0))));
}

// Some kernels take only tensors whose elements can be counted in 32 bits. For others PyTorch falls
// back on general ones.
bool IsHuge(const at::Tensor& tensor) { return tensor.defined() && tensor.numel() >= 0x7fff'ffff; }

// By how a kernel has to walk its operands to write `result` in order.
Family ElementwiseFamily(const KernelCall& call, const at::Tensor& result) {
  const int64_t inner = InnermostDim(result);
  Family family = result.is_non_overlapping_and_dense() ? Family::kElementwise : Family::kStrided;
  ForEachTensor(call.args(), [&](const at::Tensor& operand) {
    if (inner < 0 || operand.dim() == 0) return;
    bool is_alike = operand.sizes() == result.sizes();
    for (int64_t dim = 0; is_alike && dim < result.dim(); ++dim) {
      is_alike = result.size(dim) == 1 || operand.stride(dim) == result.stride(dim);
    }
    Family own = is_alike ? Family::kElementwise : Family::kStrided;
    if (is_alike && operand.is_floating_point() && result.is_floating_point() &&
        operand.dtype() != result.dtype()) {
      own = Family::kCast;
    } else if (operand.sizes() == result.sizes() && operand.stride(inner) > 2) {
      own = Family::kTransposing;
    }
    family = std::max(family, own);  // They are listed from fastest to slowest.
  });
  return family;
}

void DescribeReduction(const KernelCall& call, const at::Tensor& input, int64_t outputs,
                       Kernel& kernel) {
  bool is_inner = true;
  if (call.Has("dim") && call["dim"].isIntList() && !call.Ints("dim").empty()) {
    is_inner = std::ranges::any_of(call.Ints("dim"), [&](int64_t dim) {
      return (dim < 0 ? dim + input.dim() : dim) == InnermostDim(input);
    });
  }
  kernel.family = is_inner ? Family::kInnerReduction : Family::kOuterReduction;
  kernel.depth = input.numel() / outputs;
  // Where several blocks share a sum, their semaphores are cleared first (ATen's Reduce.cuh).
  const bool is_shared = is_inner ? kernel.depth >= 1 << 17 && outputs <= 528
                                  : kernel.depth >= 1 << 10 && outputs <= 1 << 18;
  kernel.launches = IteratorLaunches(input) * (is_shared ? 2 : 1);
}

// Corrects a kernel that is first taken to read all its arguments, to write all its results, and to
// compute nothing.
using Correction = void (*)(const KernelCall& call, const Footprint& read, const Footprint& written,
                            Kernel& kernel);

void Copy(const KernelCall& call, const Footprint& read, const Footprint& written, Kernel& kernel) {
  kernel.family = ElementwiseFamily(call, written.largest);
  if (!read.largest.defined()) return;
  kernel.launches *= std::max(IteratorLaunches(read.largest), IteratorLaunches(written.largest));
}

// Elementwise, or a reduction if it writes fewer elements than it reads.
void Arithmetic(const KernelCall& call, const Footprint& read, const Footprint& written,
                Kernel& kernel) {
  kernel.flop = std::max(read.elements(), written.elements());
  if (kernel.family != Family::kElementwise) return;
  if (written.elements() > 0 && written.elements() < read.elements() && kernel.launches == 1) {
    DescribeReduction(call, read.largest, written.elements(), kernel);
  } else {
    Copy(call, read, written, kernel);
  }
}

// As its rule describes it.
void Move(const KernelCall&, const Footprint&, const Footprint&, Kernel&) {}

void Concatenate(const KernelCall& call, const Footprint&, const Footprint& written,
                 Kernel& kernel) {
  if (!IsHuge(written.largest)) return;
  kernel.launches = 0;
  ForEachTensor(call.args(), [&](const at::Tensor& part) {  // It copies each to its slice.
    const at::Tensor& whole = written.largest;
    const bool is_spread = part.dim() == whole.dim() && part.size(0) == whole.size(0);
    kernel.launches += IteratorLaunches(is_spread ? whole : part);
  });
}

// It fills its result first, unless nothing is added.
void Pad(const KernelCall&, const Footprint& read, const Footprint& written, Kernel& kernel) {
  if (written.elements() > read.elements()) ++kernel.launches;
}

void Softmax(const KernelCall& call, const Footprint& read, const Footprint& written,
             Kernel& kernel) {
  Arithmetic(call, read, written, kernel);
  kernel.depth = written.largest.dim() > 0 ? written.largest.size(call.Int("dim")) : 1;
}

// It then looks for rows that are masked whole, and clears them.
void SafeSoftmax(const KernelCall& call, const Footprint& read, const Footprint& written,
                 Kernel& kernel) {
  Softmax(call, read, written, kernel);
  if (call.on_cuda()) kernel.extra_bytes = CheckedProduct(written.bytes, 4);
}

void LayerNorm(const KernelCall& call, const Footprint& read, const Footprint& written,
               Kernel& kernel) {
  Arithmetic(call, read, written, kernel);
  kernel.depth = c10::multiply_integers(call.Ints("normalized_shape"));
  for (const char* name : {"input", "grad_out"}) {  // It copies what is not contiguous.
    if (call.Has(name) && !call.Tensor(name).is_contiguous()) ++kernel.launches;
  }
  // Over very many short rows, the gradients of weight and bias are summed in two stages.
  if (kernel.is_backward && read.elements() >> 16 > kernel.depth && kernel.depth <= 2048) {
    kernel.launches += 4;
  }
}

// A batch norm or a pooling, whose family for channels last follows its own.
void OnImages(const KernelCall& call, const Footprint& read, const Footprint& written,
              Kernel& kernel) {
  Arithmetic(call, read, written, kernel);
  const at::Tensor& images = read.largest;
  if (images.dim() < 2 || images.numel() == 0) return;
  kernel.width = images.size(1);
  kernel.depth = images.numel() / images.size(0) / kernel.width;
  if (kernel.family == Family::kBatchNorm && IsHuge(images)) {
    kernel.launches += (kernel.is_backward ? 1 : 6) * IteratorLaunches(images);
  }
  if (!IsChannelsLast(images)) return;
  kernel.family = kernel.family == Family::kBatchNorm ? Family::kChannelsLastBatchNorm
                                                      : Family::kChannelsLastPooling;
}

// Many indices are sorted first.
void EmbeddingBackward(const KernelCall& call, const Footprint& read, const Footprint& written,
                       Kernel& kernel) {
  Arithmetic(call, read, written, kernel);
  if (call.Tensor("indices").numel() > 3072) kernel.launches = 31;
}

void IndexPut(const KernelCall& call, const Footprint& read, const Footprint& written,
              Kernel& kernel) {
  Arithmetic(call, read, written, kernel);
  if (call.Bool("accumulate")) kernel.launches += 18;  // It sorts the indices.
}

// It reads no more than it writes.
void Select(const KernelCall&, const Footprint& read, const Footprint& written, Kernel& kernel) {
  kernel.bytes = std::min(read.bytes, written.bytes) + written.bytes;
}

// Long, aligned rows are copied 16 bytes at a time (ATen's IndexKernelUtils.h).
void SelectRows(const KernelCall& call, const Footprint& read, const Footprint& written,
                Kernel& kernel) {
  constexpr int64_t kVector = 16, kWarp = 32;
  Select(call, read, written, kernel);
  const at::Tensor table = call.args().front().toTensor();
  if (table.dim() < 2 || !table.is_contiguous() || (call.Has("dim") && call.Int("dim") != 0))
    return;
  const int64_t row_bytes = table.stride(0) * table.element_size();
  if (row_bytes % kVector == 0 && row_bytes >= kVector * kWarp)
    kernel.family = Family::kElementwise;
}

void Fill(const KernelCall&, const Footprint&, const Footprint& written, Kernel& kernel) {
  kernel.bytes = written.bytes;
}

// It reads its source, and overwrites `self`.
void Overwrite(const KernelCall& call, const Footprint& read, const Footprint& written,
               Kernel& kernel) {
  Copy(call, read, written, kernel);
  kernel.bytes = read.bytes;
}

// It reads one element for each target.
void NllLoss(const KernelCall& call, const Footprint&, const Footprint&, Kernel& kernel) {
  const at::Tensor target = call.Tensor("target");
  kernel.flop = target.numel();
  kernel.bytes = target.numel() * (target.element_size() + call.Tensor("self").element_size());
}

// The summed dimension is shared out among `groups` results, which are stacked in `written`.
void CountProduct(const at::Tensor& left, const at::Tensor& right, int64_t groups,
                  const Footprint& written, Kernel& kernel) {
  kernel.dtype = DTypeOf(left.scalar_type());
  kernel.depth = left.size(-1) / groups;
  kernel.outputs = written.elements();
  kernel.flop = CheckedProduct(2, kernel.outputs / groups, left.size(-1));
  const at::Tensor& result = written.largest;
  kernel.width = result.dim() < 2 ? 1 : std::min(result.size(-2), result.size(-1));
  // Tensor cores load 16 bytes at a time.
  const auto is_unaligned = [](const at::Tensor& matrix) {
    return matrix.dim() >= 2 && matrix.element_size() == 2 &&
           std::max(matrix.stride(-2), matrix.stride(-1)) % 8 != 0;
  };
  if (is_unaligned(left) || is_unaligned(right) || is_unaligned(result)) {
    kernel.family = Family::kUnalignedProduct;
  }
}

// Of the product of the arguments at this position and the next.
template <int kLeft>
void Matmul(const KernelCall& call, const Footprint&, const Footprint& written, Kernel& kernel) {
  const c10::ArrayRef<c10::IValue> args = call.args();
  CountProduct(args[kLeft].toTensor(), args[kLeft + 1].toTensor(), 1, written, kernel);
}

void GroupedMatmul(const KernelCall& call, const Footprint&, const Footprint& written,
                   Kernel& kernel) {
  const at::Tensor left = call.Tensor("self"), weights = call.Tensor("mat2");
  const bool splits_depth = left.dim() == 2 && weights.dim() == 2;
  const int64_t groups = splits_depth ? std::max<int64_t>(written.largest.size(0), 1) : 1;
  CountProduct(left, weights, groups, written, kernel);
  kernel.family = Family::kGroupedProduct;
  if (written.largest.dim() == 2 && weights.dim() == 3) {
    const int64_t rows = written.largest.size(0) / std::max<int64_t>(weights.size(0), 1);
    kernel.width = std::min(rows, kernel.width);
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
  const int64_t groups = call.Int("groups");
  kernel.width = weight.size(0) / groups;
  const bool is_last = IsChannelsLast(call.Tensor("input")) || IsChannelsLast(weight);
  if (groups > 1 && weight.size(1) == 1) {
    kernel.family =
        is_last ? Family::kChannelsLastDepthwiseConvolution : Family::kDepthwiseConvolution;
  } else if (is_last) {
    kernel.family = Family::kChannelsLastConvolution;
  }
}

// cuDNN leaves the bias to another kernel.
void Convolution(const KernelCall& call, const Footprint&, const Footprint& written,
                 Kernel& kernel) {
  CountConvolution(call, written.largest, 1, kernel);
  if (!call.on_cuda() || !call.Tensor("bias").defined()) return;
  if (kernel.family == Family::kDepthwiseConvolution) return;  // PyTorch's own kernel adds it.
  kernel.launches += IteratorLaunches(written.largest);
  kernel.extra_bytes = CheckedProduct(written.bytes, 3);  // Twice, by a slower kernel.
}

void ConvolutionBackward(const KernelCall& call, const Footprint&, const Footprint&,
                         Kernel& kernel) {
  const at::Tensor gradient = call.Tensor("grad_output");
  CountConvolution(call, gradient, call.Wants(0) + call.Wants(1), kernel);
  Kernel bias{.launches = 0};
  if (call.Wants(2) && gradient.numel() > 0)
    DescribeReduction(call, gradient, gradient.size(1), bias);
  // cuDNN gets a copy of a gradient that has gaps.
  const int copies = gradient.is_non_overlapping_and_dense() ? 0 : IteratorLaunches(gradient);
  kernel.launches = std::max(call.Wants(0) + call.Wants(1) + bias.launches + copies, 1);
  if (call.on_cuda() && call.Wants(2)) {
    kernel.extra_bytes = CheckedProduct(gradient.numel(), gradient.element_size());
  }
}

// Each step of each row meets both weights, which follow the input among the arguments.
template <int kPasses>
void LstmLayer(const KernelCall& call, const Footprint&, const Footprint&, Kernel& kernel) {
  const at::Tensor input = call.Tensor("input");
  const at::Tensor of_input = call.args()[1].toTensor(), of_state = call.args()[2].toTensor();
  kernel.dtype = DTypeOf(input.scalar_type());
  kernel.depth = of_input.size(1) + of_state.size(1);
  kernel.outputs = CheckedProduct(input.size(1), of_input.size(0));  // The steps run in turn.
  kernel.width = std::min(input.size(1), of_input.size(0));
  kernel.flop = CheckedProduct(2, input.size(0), kernel.outputs, kernel.depth, kPasses);
}

// Forward has two products. Backward has four, and computes the scores again.
template <int kProducts>
void Attention(const KernelCall& call, const Footprint&, const Footprint&, Kernel& kernel) {
  const at::Tensor query = call.Tensor("query"), value = call.Tensor("value");
  kernel.dtype = DTypeOf(query.scalar_type());
  kernel.depth = value.size(2);
  kernel.width = query.size(3);
  kernel.outputs = CheckedProduct(query.size(0), query.size(1), query.size(2));
  if (kernel.is_backward && kernel.family == Family::kFlashAttention) {
    for (const char* name : {"out", "grad_out"}) {  // It copies them unless heads follow tokens.
      const at::Tensor given = call.Tensor(name);
      if (given.dim() == 4 && given.stride(2) != given.size(1) * given.size(3)) ++kernel.launches;
    }
  }
  kernel.causal = call.Bool("is_causal");
  kernel.flop = CheckedProduct(kProducts, query.size(0), query.size(1), query.size(2), kernel.depth,
                               query.size(3) + value.size(3));
}

// Its work is that of plain attention over as many keys as a query sees, in whole blocks.
template <int kProducts>
void MaskedAttention(const KernelCall& call, const Footprint& read, const Footprint& written,
                     Kernel& kernel) {
  constexpr int64_t kBlock = 128;
  Attention<kProducts>(call, read, written, kernel);
  if (call.schema().overload_name() == kCheckedOverload) {  // Its mask is taken to be causal.
    constexpr int kLaunchesOfWait = 50;  // About as long as the device then waits for the host.
    kernel.family = Family::kCudnnAttention;
    kernel.launches += kLaunchesOfWait;
    return;
  }
  kernel.is_flex = true;
  const int64_t all = kernel.depth, document = call.Int("document_length");
  if (document > 0) kernel.depth = std::min(all, document);
  // The last of the devices that share a sequence sees nearly all of it.
  kernel.causal &= call.Tensor("query").size(2) >= kernel.depth;
  const int64_t window = call.Int("window");
  if (window > 0 && window < kernel.depth / (kernel.causal ? 2 : 1) - kBlock) {
    kernel.depth = window + kBlock;
    kernel.causal = false;
  }
  kernel.flop = kernel.flop / all * kernel.depth;
}

struct CostRule {
  Correction correct = Arithmetic;  // Null if no kernel runs.
  Family family = Family::kElementwise;
  int launches = 1;  // On CUDA.
  bool is_backward = false;

  Kernel::Kind kind() const {
    if (family >= Family::kFlashAttention) return Kernel::kAttention;
    return family >= Family::kProduct ? Kernel::kMatmul : Kernel::kOther;
  }
};

CostRule CostRuleFor(const KernelCall& call) {
  using enum Family;
  constexpr bool kBackward = true;
  static const auto& rules = *new absl::flat_hash_map<std::string_view, CostRule>{
      {"aten::mm", {Matmul<0>, kProduct}},
      {"aten::_scaled_mm", {Matmul<0>, kProduct}},
      {"aten::bmm", {Matmul<0>, kProduct}},
      {"aten::mv", {Matmul<0>, kProduct}},
      {"aten::dot", {Matmul<0>, kProduct}},
      {"aten::vdot", {Matmul<0>, kProduct}},
      {"aten::addmm", {Matmul<1>, kProduct}},
      {"aten::addmm_", {Matmul<1>, kProduct}},
      {"aten::addmv", {Matmul<1>, kProduct}},
      {"aten::baddbmm", {Matmul<1>, kProduct}},
      {"aten::baddbmm_", {Matmul<1>, kProduct}},
      {"aten::_addmm_activation", {Matmul<1>, kProduct}},
      {"aten::_grouped_mm", {GroupedMatmul, kGroupedProduct, 2}},
      {"aten::convolution", {Convolution, kConvolution}},
      {"aten::convolution_backward", {ConvolutionBackward, kConvolution, 2, kBackward}},
      {"aten::mkldnn_rnn_layer", {LstmLayer<1>, kProduct}},
      {"aten::mkldnn_rnn_layer_backward", {LstmLayer<2>, kProduct}},

      {"aten::_scaled_dot_product_flash_attention_for_cpu", {Attention<2>, kFlashAttention}},
      {"aten::_scaled_dot_product_flash_attention", {Attention<2>, kFlashAttention}},
      {"aten::_scaled_dot_product_cudnn_attention", {Attention<2>, kCudnnAttention}},
      {"aten::_scaled_dot_product_cudnn_attention_backward",
       {Attention<5>, kCudnnAttention, 3, kBackward}},
      {"meshplan::masked_attention", {MaskedAttention<2>, kFlashAttention, 7}},
      {"meshplan::masked_attention_backward", {MaskedAttention<5>, kFlashAttention, 13, kBackward}},
      {"aten::_scaled_dot_product_efficient_attention", {Attention<2>, kEfficientAttention}},
      {"aten::_scaled_dot_product_flash_attention_for_cpu_backward",
       {Attention<5>, kFlashAttention, 1, kBackward}},
      {"aten::_scaled_dot_product_flash_attention_backward",
       {Attention<5>, kFlashAttention, 3, kBackward}},
      {"aten::_scaled_dot_product_efficient_attention_backward",
       {Attention<5>, kEfficientAttention, 2, kBackward}},

      {"aten::_softmax", {Softmax, kSoftmax}},
      {"aten::_safe_softmax", {SafeSoftmax, kSoftmax, 5}},
      {"aten::_softmax_backward_data", {Softmax, kSoftmax, 2, kBackward}},
      {"aten::_log_softmax", {Softmax, kLogSoftmax}},
      {"aten::_log_softmax_backward_data", {Softmax, kLogSoftmax, 1, kBackward}},
      {"aten::native_layer_norm", {LayerNorm, kLayerNorm}},
      {"aten::native_layer_norm_backward", {LayerNorm, kLayerNorm, 2, kBackward}},
      {"aten::_fused_rms_norm", {LayerNorm, kLayerNorm}},
      {"aten::_fused_rms_norm_backward", {LayerNorm, kLayerNorm, 2, kBackward}},
      {"aten::native_group_norm", {Arithmetic, kGroupNorm, 3}},
      {"aten::native_group_norm_backward", {Arithmetic, kGroupNorm, 5, kBackward}},
      {"aten::native_batch_norm", {OnImages, kBatchNorm, 3}},
      {"aten::native_batch_norm_backward", {OnImages, kBatchNorm, 1, kBackward}},
      {"aten::max_pool2d_with_indices", {OnImages, kPooling}},
      {"aten::max_pool2d_with_indices_backward", {OnImages, kPooling, 2, kBackward}},
      {"aten::avg_pool2d", {OnImages, kPooling}},
      {"aten::avg_pool2d_backward", {OnImages, kPooling, 1, kBackward}},
      {"aten::native_dropout", {Arithmetic, kDropout}},
      {"aten::embedding_dense_backward", {EmbeddingBackward, kIndexing, 2, kBackward}},
      {"aten::index_put", {IndexPut, kIndexing, 2, kBackward}},
      {"aten::index_put_", {IndexPut, kIndexing, 1, kBackward}},
      {"aten::_index_put_impl_", {IndexPut, kIndexing, 1, kBackward}},
      {"aten::_thnn_fused_lstm_cell_backward_impl", {Arithmetic, kElementwise, 2}},
      {"aten::masked_fill", {Arithmetic, kElementwise, 2}},
      {"aten::scatter", {Arithmetic, kIndexing, 2}},
      {"aten::cumsum", {Arithmetic, kStrided, 2}},
      {"aten::topk", {Arithmetic, kStrided, 2}},
      {"aten::sort", {Arithmetic, kStrided, 22}},

      {"aten::nll_loss_forward", {NllLoss}},
      {"aten::nll_loss2d_forward", {NllLoss, kElementwise, 3}},

      {"aten::_to_copy", {Copy}},
      {"aten::cat", {Concatenate, kConcatenation}},
      {"aten::clone", {Copy}},
      {"aten::constant_pad_nd", {Pad, kStrided}},
      {"aten::im2col", {Move, kStrided}},
      {"aten::flip", {Move, kStrided}},
      {"aten::lift_fresh_copy", {Copy}},
      {"aten::repeat", {Move, kStrided}},
      {"aten::roll", {Move, kStrided, 2}},
      {"aten::select_backward", {Move, kStrided, 2}},
      {"aten::select_scatter", {Move, kStrided, 2}},
      {"aten::slice_backward", {Move, kStrided, 2}},
      {"aten::slice_scatter", {Move, kStrided, 2}},
      {"aten::stack", {Move, kConcatenation}},
      {"aten::tril", {Copy}},
      {"aten::triu", {Copy}},
      {"aten::copy", {Select}},
      {"aten::copy_", {Overwrite}},

      {"aten::embedding", {SelectRows, kIndexing}},
      {"aten::gather", {Select, kIndexing}},
      {"aten::index", {Select, kIndexing}},
      {"aten::index_select", {SelectRows, kIndexing}},
      {"aten::take", {Select, kIndexing}},

      {"aten::arange", {Fill}},
      {"aten::fill", {Fill}},
      {"aten::fill_", {Fill}},
      {"aten::full", {Fill}},
      {"aten::full_like", {Fill}},
      {"aten::new_full", {Fill}},
      {"aten::new_ones", {Fill}},
      {"aten::new_zeros", {Fill}},
      {"aten::nll_loss_backward", {Fill, kElementwise, 2}},
      {"aten::nll_loss2d_backward", {Fill, kElementwise, 2}},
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

Kernel::Kind KindOf(const KernelCall& call) { return CostRuleFor(call).kind(); }

std::optional<Kernel> CostOf(const KernelCall& call, c10::ArrayRef<c10::IValue> results) {
  const CostRule rule = CostRuleFor(call);
  if (rule.correct == nullptr || ReturnsOnlyViews(call, results)) return std::nullopt;
  const Footprint read(call.args()), written(results);
  if (!written.largest.defined()) return std::nullopt;
  Kernel kernel = {.kind = rule.kind(),
                   .dtype = DTypeOf(written.largest.scalar_type()),
                   .bytes = CheckedSum(read.bytes, written.bytes),
                   .family = rule.family,
                   .is_backward = rule.is_backward,
                   .launches = rule.launches};
  rule.correct(call, read, written, kernel);
  return kernel;
}

bool DrawsRandomNumbers(const KernelCall& call) {
  return call.op().hasTag(at::Tag::nondeterministic_seeded) &&
         (!call.Has("dropout_p") || call["dropout_p"].toDouble() > 0);
}

}  // namespace meshplan

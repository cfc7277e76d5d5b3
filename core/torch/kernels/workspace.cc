#include "core/torch/kernels/workspace.h"

#include <ATen/OpMathType.h>
#include <ATen/core/function_schema.h>

#include <algorithm>
#include <numeric>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "core/base/checked.h"
#include "core/graph/graph.h"

namespace meshplan {
namespace {

using WorkspaceRule = int64_t (*)(const KernelCall& call, const at::Tensor& first_result);

constexpr int64_t kFloatBytes = sizeof(float);

int64_t DenseBytes(const at::Tensor& tensor) {
  return CheckedProduct(tensor.numel(), tensor.element_size());
}

int64_t SumBytes(const at::Tensor& term) {
  return static_cast<int64_t>(c10::elementSize(at::toOpMathType(term.scalar_type())));
}

int64_t CopyUnlessContiguous(const at::Tensor& tensor) {
  return tensor.is_contiguous() ? 0 : DenseBytes(tensor);
}

// Of a kernel that reads only contiguous tensors.
int64_t OperandCopies(const KernelCall& call, const at::Tensor& /*first_result*/) {
  int64_t bytes = 0;
  ForEachTensor(call.args(), [&](const at::Tensor& operand) {
    bytes = CheckedSum(bytes, CopyUnlessContiguous(operand));
  });
  return bytes;
}

// The queries' gradients are summed in float32, in whole tiles, beside one number for each query.
int64_t QuerySums(const at::Tensor& query, int64_t tile_rows, int64_t tile_width) {
  return CheckedProduct(query.size(0), query.size(1), RoundUp(query.size(2), tile_rows),
                        RoundUp(query.size(3), tile_width) + 1, kFloatBytes);
}

int64_t FlashAttentionSums(const KernelCall& call, const at::Tensor& /*first_result*/) {
  const at::Tensor query = call.Tensor("query"), key = call.Tensor("key");
  // Heads that share keys and values first get gradients of their own for them.
  const int64_t group = query.size(1) / key.size(1);
  return CheckedSum(QuerySums(query, 128, query.size(3) <= 128 ? 32 : 64),
                    group > 1 ? CheckedProduct(2, group, DenseBytes(key)) : 0,
                    CopyUnlessContiguous(call.Tensor("grad_out").transpose(1, 2)),
                    CopyUnlessContiguous(call.Tensor("out").transpose(1, 2)));
}

// In float32 it first multiplies the result by its gradient. In 16 bits, the sums for wide keys and
// values do not fit in registers. ATen's attention_backward.cu and kernel_backward.h have the
// rules.
int64_t EfficientAttentionSums(const KernelCall& call, const at::Tensor& /*first_result*/) {
  constexpr int64_t kTile = 64, kWidestInRegisters = 128, kMostBlocks = 200;
  const at::Tensor key = call.Tensor("key"), value = call.Tensor("value");
  const at::Tensor gradient = call.Tensor("grad_out_").transpose(1, 2);
  int64_t bytes = QuerySums(call.Tensor("query"), kTile, kTile);
  if (key.element_size() == kFloatBytes) {
    bytes = std::max(bytes, DenseBytes(gradient));
  } else if (std::max(key.size(3), value.size(3)) > kWidestInRegisters) {
    const int64_t heads = CheckedProduct(key.size(0), key.size(1));
    const int64_t tiles = CheckedProduct(heads, RoundUp(key.size(2), kTile) / kTile);
    const int64_t width = RoundUp(key.size(3), 2 * kTile) + RoundUp(value.size(3), 2 * kTile);
    bytes = CheckedSum(bytes, CheckedProduct(std::max(heads, std::min(tiles, kMostBlocks)), kTile,
                                             width, kFloatBytes));
  }
  return CheckedSum(bytes, CopyUnlessContiguous(gradient));
}

// FlexAttention's lists of blocks and their sorting, and in backward one number for each query.
int64_t BlockLists(const KernelCall& call, const at::Tensor& first_result) {
  constexpr int64_t kBlock = 128, kBytesPerPair = 32;
  const at::Tensor query = call.Tensor("query");
  if (call.schema().overload_name() == kCheckedOverload && call.Has("grad_out"))
    return FlashAttentionSums(call, first_result);
  const auto blocks = [&](const at::Tensor& x) { return RoundUp(x.size(2), kBlock) / kBlock; };
  return CheckedSum(
      CheckedProduct(query.size(0), blocks(query), blocks(call.Tensor("key")), kBytesPerPair),
      call.Has("grad_out") ? query.numel() / query.size(3) * kFloatBytes : 0);
}

// Under a formula the CPU has all scores of some queries: once for each call of the formula, and a
// few times more. This is an upper bound, since many of those calls have fewer heads or rows.
int64_t ScoredRun(const KernelCall& call) {
  constexpr int64_t kRun = 64, kCopiesOfScores = 5;
  const at::Tensor query = call.Tensor("query"), key = call.Tensor("key");
  const int64_t passes = call.Has("grad_out") ? 2 : 1, run = std::min(kRun, query.size(2));
  const int64_t calls = std::ranges::count(call["formula"].toStringRef(), '.') / 2;
  const int64_t for_each_query =
      CheckedSum(CheckedProduct(key.size(2), kCopiesOfScores + calls), 4 * query.size(3));
  const int64_t elements = CheckedSum(key.numel(), call.Tensor("value").numel());
  const int64_t copies = passes - 1 + (key.element_size() < kFloatBytes ? passes : 0);
  return CheckedProduct(
      CheckedSum(CheckedProduct(query.size(0), query.size(1), run, for_each_query, passes),
                 CheckedProduct(elements, copies)),
      SumBytes(query));
}

// The CPU takes some queries at a time, with a dense mask and results of their own. Backward sums
// the gradients of keys and values in float32.
int64_t QueryRun(const KernelCall& call, const at::Tensor& /*first_result*/) {
  constexpr int64_t kRun = 256;
  if (call.Has("formula")) return ScoredRun(call);
  const at::Tensor query = call.Tensor("query"), key = call.Tensor("key");
  const int64_t run = std::min(kRun, query.size(2));
  const int64_t mask = CheckedProduct(query.size(0), run, key.size(2), query.element_size() + 1);
  const int64_t queries = CheckedProduct(query.size(0), query.size(1), run, query.size(3) + 1,
                                         std::max(kFloatBytes, query.element_size()));
  if (!call.Has("grad_out")) return CheckedSum(mask, queries);
  const int64_t elements = CheckedSum(key.numel(), call.Tensor("value").numel());
  const int64_t sums = key.element_size() < kFloatBytes ? kFloatBytes : 0;
  return CheckedSum(mask, 2 * queries, CheckedProduct(elements, key.element_size() + sums));
}

// The CPU widens and scales the operands, multiplies them in float32, and narrows a copy.
int64_t WideProduct(const KernelCall& call, const at::Tensor& result) {
  const int64_t widened = CheckedSum(2 * call.Tensor("self").numel(), call.Tensor("mat2").numel());
  return CheckedSum(CheckedProduct(CheckedSum(widened, result.numel()), kFloatBytes),
                    DenseBytes(result));
}

// Beyond what one kernel does, it sorts the indices, and first sums runs of up to ten equal ones.
int64_t EmbeddingSums(const KernelCall& call, const at::Tensor& table) {
  constexpr int64_t kMostInOneKernel = 3072, kRunLength = 10;
  const int64_t count = call.Tensor("indices").numel();
  if (count <= kMostInOneKernel) return 0;
  return CheckedProduct(count / kRunLength + std::min(count, table.size(0)), table.size(1),
                        SumBytes(table));
}

// A long sum over rows, such as a bias's gradient, is shared out among several blocks of threads
// for each group of columns, and they leave their parts in memory. ATen's Reduce.cuh has the rule.
int64_t SumsOverRows(const KernelCall& call, const at::Tensor& result) {
  constexpr int64_t kWarp = 32, kMostThreads = 512, kLeastTerms = 16, kMostTerms = 256;
  constexpr int64_t kResidentThreads = int64_t{132} * 2048;  // Of an H100.
  const at::Tensor terms = call.Tensor("self");
  const int64_t columns = result.numel();
  if (terms.dim() < 2 || columns < 2 || result.size(-1) != terms.size(-1)) return 0;
  const auto divided = [](int64_t a, int64_t b) { return RoundUp(a, b) / b; };
  const int64_t vector = std::gcd(result.size(-1), 4), threads = kMostThreads / vector;
  const int64_t each = divided(terms.numel() / columns, threads / kWarp);  // Terms for a thread.
  const int64_t groups = divided(columns, vector * kWarp), resident = kResidentThreads / threads;
  if (each < kMostTerms || groups > resident) return 0;
  const int64_t blocks = std::max(std::min(divided(resident, groups), divided(each, kLeastTerms)),
                                  divided(each, kMostTerms));
  return blocks > 1 ? CheckedProduct(columns, blocks, kWarp, vector, SumBytes(terms)) : 0;
}

// Terms whose offsets do not fit in 32 bits take several kernels. Between those, a 16-bit result's
// sums wait in float32.
int64_t SumsBetweenKernels(const KernelCall& call, const at::Tensor& result) {
  const bool is_split = DenseBytes(call.Tensor("self")) > int64_t{1} << 31;
  return is_split && result.element_size() == 2 ? CheckedProduct(result.numel(), kFloatBytes) : 0;
}

int64_t Sums(const KernelCall& call, const at::Tensor& result) {
  return CheckedSum(SumsOverRows(call, result), SumsBetweenKernels(call, result));
}

// oneDNN works in layouts of its own, into which it copies the weight, and images whose channels
// do not come last. Its choice for other types than float32 depends on the processor.
struct OneDnnCopies {
  int64_t input_bytes = 0, weight_bytes = 0, output_bytes = 0;

  OneDnnCopies(const KernelCall& call, const at::Tensor& output) {
    const at::Tensor input = call.Tensor("input"), weight = call.Tensor("weight");
    if (input.scalar_type() != at::kFloat || !IsOneDnns(call)) return;
    weight_bytes = DenseBytes(weight);
    if (input.suggest_memory_format() != at::MemoryFormat::Contiguous ||
        weight.suggest_memory_format() != at::MemoryFormat::Contiguous) {
      weight_bytes += weight.is_contiguous() ? weight_bytes : 0;  // It is converted first.
      return;
    }
    input_bytes = DenseBytes(input);
    output_bytes = DenseBytes(output);
  }

  // As ConvParams::use_mkldnn decides on one thread.
  static bool IsOneDnns(const KernelCall& call) {
    const at::Tensor input = call.Tensor("input"), weight = call.Tensor("weight");
    const auto is_one = [](int64_t value) { return value == 1; };
    const bool is_product = std::ranges::all_of(weight.sizes().slice(2), is_one) &&
                            std::ranges::all_of(call.Ints("stride"), is_one);
    return (!is_product || input.size(0) >= 16) && (input.size(0) > 1 || call.Int("groups") > 1 ||
                                                    weight.size(-1) > 3 || input.numel() > 20480);
  }
};

// The copies of the operands go before the result is copied out.
int64_t ConvolutionCopies(const KernelCall& call, const at::Tensor& output) {
  const auto [input_bytes, weight_bytes, output_bytes] = OneDnnCopies(call, output);
  return std::max(CheckedSum(input_bytes, weight_bytes), output_bytes);
}

int64_t ConvolutionBackwardCopies(const KernelCall& call, const at::Tensor& /*first_result*/) {
  const auto [input_bytes, weight_bytes, output_bytes] =
      OneDnnCopies(call, call.Tensor("grad_output"));
  return std::max(CheckedSum(input_bytes, output_bytes), weight_bytes);
}

// It allocates the input's gradient twice.
int64_t SecondGradient(const KernelCall& /*call*/, const at::Tensor& gradient) {
  return gradient.defined() ? DenseBytes(gradient) : 0;
}

}  // namespace

int64_t WorkspaceBytes(const KernelCall& call, c10::ArrayRef<c10::IValue> results) {
  using Rules = absl::flat_hash_map<std::string_view, WorkspaceRule>;
  static const auto& on_both = *new Rules{
      {"aten::_log_softmax", OperandCopies},
      {"aten::_log_softmax_backward_data", OperandCopies},
      {"aten::_softmax", OperandCopies},
      {"aten::_softmax_backward_data", OperandCopies},
      {"aten::native_layer_norm_backward", OperandCopies},
  };
  static const auto& on_cuda = *new Rules{
      // cuDNN says what it needs only on the device. Its backward sums in the same way.
      {"aten::_scaled_dot_product_cudnn_attention_backward", FlashAttentionSums},
      {"aten::_scaled_dot_product_efficient_attention_backward", EfficientAttentionSums},
      {"aten::_scaled_dot_product_flash_attention_backward", FlashAttentionSums},
      {"aten::embedding_dense_backward", EmbeddingSums},
      {"aten::mean", Sums},
      {"aten::sum", Sums},
      {"meshplan::masked_attention", BlockLists},
      {"meshplan::masked_attention_backward", BlockLists},
  };
  static const auto& on_cpu = *new Rules{
      {"aten::_scaled_mm", WideProduct},
      {"aten::convolution", ConvolutionCopies},
      {"aten::convolution_backward", ConvolutionBackwardCopies},
      {"aten::native_batch_norm_backward", SecondGradient},
      {"meshplan::masked_attention", QueryRun},
      {"meshplan::masked_attention_backward", QueryRun},
  };
  for (const Rules* rules : {&on_both, call.on_cuda() ? &on_cuda : &on_cpu}) {
    const auto found = rules->find(call.schema().name());
    if (found != rules->end()) return found->second(call, results.front().toTensor());
  }
  return 0;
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

}  // namespace meshplan

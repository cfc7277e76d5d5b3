#include "core/sharding/attention/kernels.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/tuning.h"
#include "core/runner/work.h"
#include "core/sharding/strategy.h"

namespace meshplan {
namespace {

constexpr int64_t kHeadAlignment = 8, kWidestFlashHead = 256;

// Rows, heads, positions and a width, where only heads are shared.
bool HasPlainOperands(const Call& call) {
  const Sizes &query = call.operands[0], &key = call.operands[1], &value = call.operands[2];
  return query.size() == 4 && key.size() == 4 && value.size() == 4 && key[0] == query[0] &&
         value[0] == key[0] && value[1] == key[1] && key[1].Divides(query[1]) &&
         !query[3].varies() && !value[3].varies();
}

Value AttendWithKernel(const Call& call, const Parts& /*parts*/, Emitter& e) {
  return e.Op(
      "meshplan::fused_attention",
      {call.Tensor("query"), call.Tensor("key"), call.Tensor("value"), call.Bool("is_causal"),
       *call.node.Find("scale"), std::string(call.implementation.kernel)},
      2);
}

// The efficient kernel takes no shared heads, and without it PyTorch would hold all scores.
Value AttendWithRepeatedHeads(const Call& call, const Parts& /*parts*/, Emitter& e) {
  const int64_t repeats = call.operands[0][1].bound() / call.operands[1][1].bound();
  std::vector<Arg> args;
  for (const Argument& each : call.node.args) {
    if (each.name == "key" || each.name == "value") {
      args.emplace_back(each.name, e.Op("repeat_interleave.self_int", {each, repeats, 1}));
    } else if (each.name != "enable_gqa") {
      args.emplace_back(each.name, each);
    }
  }
  const Value result = e.Op("scaled_dot_product_attention", args);
  e.last().autocast = call.node.autocast;
  return result;
}

Value AttendAfterCheck(const Call& call, const Parts& /*parts*/, Emitter& e) {
  std::vector<Arg> args = ArgsOf(call.node);
  args.emplace_back("kernel", std::string(call.implementation.kernel));
  return e.Op(absl::StrCat("meshplan::masked_attention.", kCheckedOverload), args, 2);
}

bool IsUnsplit(const Rule& /*rule*/, const Mesh& /*mesh*/, Strategy& strategy) {
  return strategy.lowered_axes.empty();
}

Implementation With(std::string_view kernel, Emit emit) {
  return {.name = "attention_kernel", .emit = emit, .place = IsUnsplit, .kernel = kernel};
}

}  // namespace

std::string_view FusedKernelFor(const Call& call) {
  const AttentionKernel best = call.node.attention;
  if (best == AttentionKernel::kNone || !HasPlainOperands(call) || call.Has("attn_mask") ||
      call.Real("dropout_p") > 0 || call.node.autocast) {
    return "";
  }
  const Size &queries = call.operands[0][2], &keys = call.operands[1][2];
  const int64_t width = call.operands[0][3].bound(), of_values = call.operands[2][3].bound();
  if (of_values > width || (call.Bool("is_causal") && queries != keys)) return "";
  if (best == AttentionKernel::kCpu) return call.dtype.bytes() <= 4 ? kFlashKernel : "";
  if (call.dtype.bytes() != 2 || width % kHeadAlignment != 0 || of_values % kHeadAlignment != 0 ||
      width > kWidestFlashHead) {
    return "";
  }
  // cuDNN builds a kernel for each new length, which takes longer than many steps.
  const bool suits_cudnn = width <= kWidestCudnnHead && !queries.varies() && !keys.varies();
  return best == AttentionKernel::kCudnn && suits_cudnn ? kCudnnKernel : kFlashKernel;
}

void OfferAttentionKernels(const Call& call, Rule& rule) {
  const AttentionKernel best = call.node.attention;
  if (best == AttentionKernel::kNone || best == AttentionKernel::kCpu) return;
  const std::string_view kernel = FusedKernelFor(call);
  if (kernel.empty()) {
    const bool flash_takes_it = call.dtype.bytes() == 2 && !call.Has("attn_mask");
    if (!flash_takes_it && HasPlainOperands(call) && call.operands[0][1] != call.operands[1][1] &&
        !call.operands[0][1].varies()) {
      rule.implementations.emplace_back(With(kEfficientKernel, AttendWithRepeatedHeads));
    }
  } else if (best == AttentionKernel::kCudnn) {
    rule.implementations = {With(kernel, AttendWithKernel)};
  } else if (call.operands[0][3] != call.operands[2][3]) {  // Padded values may still be faster.
    rule.implementations.emplace_back(With(kernel, AttendWithKernel));
  }
}

void OfferMaskedKernels(const Call& call, Rule& rule) {
  if (FusedKernelFor(call) == kCudnnKernel &&
      call.operands[0][2].bound() >= kTuning.min_checked_mask_length) {
    rule.implementations.emplace_back(With(kCudnnKernel, AttendAfterCheck));
  }
}

}  // namespace meshplan

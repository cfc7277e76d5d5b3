#include "core/sharding/attention/split.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "core/sharding/attention/halves.h"
#include "core/sharding/attention/kernels.h"
#include "core/sharding/attention/ring.h"
#include "core/sharding/strategy.h"

namespace meshplan {
namespace {

// With the implementation's kernel, from the positions that start at `own * stride + offset`.
Value AttendInBlocks(const Call& call, const Parts& parts, Value queries, int64_t stride,
                     int64_t offset, Emitter& e) {
  const std::vector<Value> sources = {queries, call.Tensor("key"), call.Tensor("value")};
  std::vector<Arg> args;
  args.reserve(sources.size());
  for (Value each : sources) args.emplace_back(e.Op("detach", {each}));
  args.insert(args.end(), {parts.own(), stride, offset, *call.node.Find("scale"),
                           std::string(call.implementation.kernel)});
  const Value out = e.Op("meshplan::causal_blocks", args, 2);
  const Value result = e.Op("alias", {out});  // In backward, this one stands for its gradient.
  if (!IsTrained(call)) return result;
  return e.WithBackward(result, sources, [&](Value given) {
    args.insert(args.begin(), {given, out, Value{out.id + 1}});
    const Value first = e.Op("meshplan::causal_blocks_backward", args, 3);
    return std::vector<Value>{first, {first.id + 1}, {first.id + 2}};
  });
}

Value AttendFromHalves(const Call& call, const Parts& parts, Emitter& e) {
  Halves halves(call, parts, /*has_all_keys=*/true, e);
  const int64_t rows = call.operands[0].end()[-2].bound();
  const auto attend = [&](Value queries, bool is_others) {
    if (!call.implementation.kernel.empty()) {
      return is_others
                 ? AttendInBlocks(call, parts, queries, -rows, parts.count() * rows - rows / 2, e)
                 : AttendInBlocks(call, parts, queries, rows, 0, e);
    }
    const Value result =
        e.Op("meshplan::causal_half",
             {queries, call.Tensor("key"), call.Tensor("value"), parts.own(), parts.count(),
              is_others, *call.node.Find("scale"), call.Bool("enable_gqa")});
    e.last().autocast = call.node.autocast;
    return result;
  };
  const auto [first, second] = halves.Of(call.Tensor("query"), -2, call.is_trained[0]);
  const Value own = attend(first, false);
  return halves.Joined(own, halves.Swapped(attend(second, true), IsTrained(call)), -2);
}

Value AttendInOwnBlocks(const Call& call, const Parts& parts, Emitter& e) {
  return AttendInBlocks(call, parts, call.Tensor("query"), call.operands[0][2].bound(), 0, e);
}

Value AttendToRuns(const Call& call, const Parts& /*parts*/, Emitter& e) {
  return e.Op("meshplan::masked_attention", ArgsOf(call.node), 2);
}

Value AttendToRunsFromHalves(const Call& call, const Parts& parts, Emitter& e) {
  std::vector<Arg> args = ArgsOf(call.node);
  Halves halves(call, parts, /*has_all_keys=*/true, e);
  const auto set = [&](std::string_view name, const Arg& value) {
    std::ranges::find(args, name, &Arg::name)->data = value.data;
  };
  set("query", halves.WithOthers(call.Tensor("query"), -2, call.is_trained[0]));
  for (const char* name : {"first", "end"})
    set(name, halves.WithOthers(call.Tensor(name), -1, false));
  // For the time model: each device's queries now see half of the keys.
  set("is_causal", false);
  set("document_length", (call.operands[1][2].bound() + 1) / 2);
  const Value swapped = e.Op("meshplan::masked_attention", args, 2);
  const Value result = e.Op("alias", {halves.WithOthers(swapped, -2, IsTrained(call))});
  e.Op("alias", {Value{swapped.id + 1}});  // Only backward reads the second result.
  return result;
}

// PyTorch's kernels align their causal mask to the first query that they are given.
Value AttendFromOwnQueries(const Call& call, const Parts& parts, Emitter& emitter) {
  std::vector<Arg> args = {
      call.Tensor("query"),   call.Tensor("key"),       call.Tensor("value"),   parts.own(),
      call.Real("dropout_p"), *call.node.Find("scale"), call.Bool("enable_gqa")};
  if (const Size& queries = call.operands[0].end()[-2]; queries.varies()) {
    Digit end = queries.digits().front();
    end.bound *= parts.count();
    end.is_end = true;
    args.emplace_back(Size(Digits{end}));
  }
  const Value result = emitter.Op("meshplan::causal_attention", args);
  emitter.last().autocast = call.node.autocast;
  return result;
}

Implementation Balanced(Emit emit, std::string_view kernel) {
  return {.name = "balanced_attention", .emit = emit, .moves_rows = true, .kernel = kernel};
}

bool IsSplit(const Rule& /*rule*/, const Mesh& /*mesh*/, Strategy& strategy) {
  return !strategy.lowered_axes.empty();
}

}  // namespace

void SplitCausalAttention(const Call& call, Rule& rule) {
  rule.Lower(rule.operands[0].end()[-2], AttendFromOwnQueries);
  if (call.Real("dropout_p") > 0) return;
  const std::string_view kernel = FusedKernelFor(call);
  // CUDA's flash attention aligns its mask to the last key, and so needs no second block.
  const bool takes_blocks =
      !kernel.empty() && !call.operands[0][2].varies() &&
      (kernel == kCudnnKernel || call.node.attention == AttentionKernel::kCpu);
  if (takes_blocks) {
    rule.implementations.emplace_back(Implementation{
        .name = "attention_kernel", .emit = AttendInOwnBlocks, .place = IsSplit, .kernel = kernel});
    rule.implementations.emplace_back(Balanced(AttendFromHalves, kernel));
  }
  rule.implementations.emplace_back(Balanced(AttendFromHalves, ""));
  const std::string_view in_ring = kernel.empty() ? kFlexKernel : kernel;
  if (SuitsRing(call, in_ring)) rule.implementations.emplace_back(InRing(in_ring));
}

void SplitMaskedAttention(const Call& call, Rule& rule) {
  // Windows and short documents give all devices the same work anyway.
  const int64_t document = call.Int("document_length");
  const bool is_uneven = call.Bool("is_causal") && call.Int("window") == 0 &&
                         (document == 0 || document >= call.operands[1][2].bound());
  if (is_uneven || SuitsRing(call, kFlexKernel)) rule.Lower(rule.operands[0][2], AttendToRuns);
  if (is_uneven) OfferMaskedKernels(call, rule);
  if (is_uneven) rule.implementations.emplace_back(Balanced(AttendToRunsFromHalves, kFlexKernel));
  if (SuitsRing(call, kFlexKernel)) rule.implementations.emplace_back(InRing(kFlexKernel));
}

}  // namespace meshplan

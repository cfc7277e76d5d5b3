#include "core/sharding/attention/ring.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/base/tuning.h"
#include "core/sharding/attention/halves.h"
#include "core/sharding/attention/kernels.h"
#include "core/sharding/strategy.h"

namespace meshplan {
namespace {

class Ring {
 public:
  Ring(const Call& call, const Parts& parts, Emitter& e)
      : call_(call), parts_(parts), e_(e), halves_(call, parts, /*has_all_keys=*/false, e) {}

  // With masked attention, from the run of keys that each of the device's queries sees. It emits
  // two outputs.
  Value OverRuns(Value first, Value end) {
    runs_ = {halves_.WithOthers(first, -1, false), halves_.WithOthers(end, -1, false)};
    const Value swapped = Run(halves_.WithOthers(call_.Tensor("query"), -2, call_.is_trained[0]));
    const Value result = e_.Op("alias", {halves_.WithOthers(swapped, -2, IsTrained(call_))});
    e_.Op("alias", {logsumexp_});
    return result;
  }

  // With the implementation's kernel, which knows only the causal mask.
  Value Causal() {
    const Value ordered = Run(InOrder("query", call_.is_trained[0]));
    const Value first = e_.Op("meshplan::halves", {ordered, -2, ordered, 1}, 2);
    return halves_.WithOthers(Ordered(first, {first.id + 1}), -2, IsTrained(call_));
  }

 private:
  using Pair = std::array<Value, 2>;

  Value Run(Value queries) {
    const std::vector<Value> sources = {queries, InOrder("key", call_.is_trained[1]),
                                        InOrder("value", call_.is_trained[2])};
    for (size_t i = 0; i < sources.size(); ++i) own_[i] = e_.Op("detach", {sources[i]});
    Forward();
    const Value result = e_.Op("alias", {out_});  // In backward, this one stands for its gradient.
    if (!IsTrained(call_)) return result;
    return e_.WithBackward(result, sources, [&](Value given) { return Backward(given); });
  }

  // It undoes itself.
  Value Ordered(Value first, Value second) {
    return e_.Op("meshplan::halves_in_order", {first, second, parts_.own(), parts_.count()});
  }

  Value InOrder(std::string_view name, bool has_gradient) {
    const auto [first, second] = halves_.Of(call_.Tensor(name), -2, has_gradient);
    return Ordered(first, second);
  }

  Pair PassedOn(const Pair& pair) {
    const Collective shift{.axes = parts_.axes,
                           .size = static_cast<int>(parts_.count()),
                           .forward = CollectiveKind::kShift,
                           .overlaps = true};
    return {e_.Exchange(pair[0], shift), e_.Exchange(pair[1], shift)};
  }

  // Those of the operator that attends to one step's part.
  std::vector<Arg> Arguments(int64_t step, const Pair& part) {
    const Arg scale = *call_.node.Find("scale"), none = Argument::None();
    if (!runs_) {
      return {own_[0],        part[0], part[1], parts_.own(),
              parts_.count(), step,    scale,   std::string(call_.implementation.kernel)};
    }
    // For the time model: how many keys a query sees in all steps.
    int64_t seen =
        call_.operands[1][2].bound() * parts_.count() / (call_.Bool("is_causal") ? 2 : 1);
    for (int64_t limit : {call_.Int("window"), call_.Int("document_length")})
      seen = limit > 0 ? std::min(seen, limit) : seen;
    Pair runs = *runs_;
    for (Value& each : runs)
      each = e_.Op("meshplan::places_in_part", {each, parts_.own(), parts_.count(), step});
    return {own_[0],
            part[0],
            part[1],
            runs[0],
            runs[1],
            none,
            none,
            scale,
            false,
            0,
            seen / parts_.count() + 1};
  }

  void GoRound(absl::FunctionRef<void(int64_t step, std::vector<Arg> args)> attend) {
    Pair part = {own_[1], own_[2]};
    for (int64_t step = 0; step < parts_.count(); ++step) {
      const Pair next = step + 1 < parts_.count() ? PassedOn(part) : part;
      attend(step, Arguments(step, part));
      part = next;
    }
  }

  void Forward() {
    GoRound([&](int64_t step, const std::vector<Arg>& args) {
      const Value out =
          e_.Op(runs_ ? "meshplan::masked_attention" : "meshplan::ring_block", args, 2);
      const Value wide = e_.Op("to.dtype", {out, DType::kFloat32});
      Value logsumexp = {out.id + 1};
      if (runs_) logsumexp = e_.Op("meshplan::logsumexp_of_runs", {logsumexp, args[3], args[4]});
      out_ = step == 0 ? wide
                       : e_.Op("meshplan::merged_attention",
                               {out_, logsumexp_, wide, logsumexp, runs_.has_value()}, 2);
      logsumexp_ = step == 0 ? logsumexp : Value{out_.id + 1};
    });
    out_ = e_.Op("to.dtype", {out_, call_.dtype});
  }

  std::vector<Value> Backward(Value given) {
    std::vector<Value> sums(own_.size());
    GoRound([&](int64_t step, std::vector<Arg> args) {
      args.insert(args.begin(), {given, out_, logsumexp_});
      const Value first = e_.Op(
          runs_ ? "meshplan::masked_attention_backward" : "meshplan::ring_block_backward", args, 3);
      for (int i = 0; i < sums.size(); ++i) {
        const Value term = {first.id + i};
        sums[i] = step == 0 ? e_.Op("to.dtype", {term, DType::kFloat32})
                            : e_.Op("add.Tensor", {sums[i], term});
      }
      std::ranges::copy(PassedOn({sums[1], sums[2]}), sums.begin() + 1);
    });
    for (Value& sum : sums) sum = e_.Op("to.dtype", {sum, call_.dtype});
    return sums;
  }

  const Call& call_;
  const Parts& parts_;
  Emitter& e_;
  Halves halves_;
  std::optional<Pair> runs_;    // For masked attention.
  std::array<Value, 3> own_{};  // Query, key and value, without a history.
  Value out_{}, logsumexp_{};
};

Value AttendInRing(const Call& call, const Parts& parts, Emitter& e) {
  Ring ring(call, parts, e);
  if (call.Has("first")) return ring.OverRuns(call.Tensor("first"), call.Tensor("end"));
  if (call.implementation.kernel != kFlexKernel) return ring.Causal();
  const Value end = e.Op("meshplan::causal_ends", {call.Tensor("query"), parts.own()});
  return ring.OverRuns(e.Op("zeros_like", {end}), end);
}

bool PlaceInRing(const Rule& rule, const Mesh& mesh, Strategy& strategy) {
  const int axis = strategy.lowered_axes.front();
  const int64_t length = rule.factors[rule.operands[0][2].front()].size.bound();
  strategy.operands[1][axis] = strategy.operands[2][axis] = strategy.operands[0][axis];
  return strategy.lowered_axes.size() == 1 && mesh[axis] <= kTuning.max_ring_devices &&
         length % (2 * int64_t{mesh[axis]}) == 0 && length / mesh[axis] >= kTuning.min_ring_queries;
}

}  // namespace

bool SuitsRing(const Call& call, std::string_view kernel) {
  const Sizes &query = call.operands[0], &key = call.operands[1];
  return query.size() == 4 && key.size() == 4 &&
         (key == call.operands[2] || kernel != kFlexKernel) && key[0] == query[0] &&
         key[1].Divides(query[1]) && !query[2].varies() &&
         query[2].bound() >= 2 * kTuning.min_ring_queries && call.dtype.bytes() <= 4 &&
         !call.node.autocast && !call.Has("keys");
}

Implementation InRing(std::string_view kernel) {
  return {.name = "ring_attention",
          .emit = AttendInRing,
          .moves_rows = true,
          .place = PlaceInRing,
          .kernel = kernel};
}

}  // namespace meshplan

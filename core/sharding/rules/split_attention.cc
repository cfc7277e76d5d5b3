#include "core/sharding/rules/split_attention.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>
#include <vector>

#include "core/base/tuning.h"
#include "core/sharding/strategy.h"

namespace meshplan {
namespace {

// Late queries see more keys than early ones. So each device swaps the second half of its queries
// with the device that is as far from the other end, and then all have the same work:
//
//     device     0     1     2                        0     1     2
//     halves    0 1   2 3   4 5       become         0 5   2 3   4 1
class Halves {
 public:
  Halves(const Call& call, const Parts& parts, Emitter& e)
      : keys_(call.Tensor("key")),
        in_keys_(call.implementation.place ? 1 : parts.count()),
        parts_(parts),
        e_(e) {}

  // The device's own first half, and the other's second.
  std::pair<Value, Value> Of(Value whole, int dim, bool has_gradient) {
    const Value first = e_.Op("meshplan::halves", {whole, dim, keys_, in_keys_}, 2);
    return {first, Swapped({first.id + 1}, has_gradient)};
  }

  Value Joined(Value first, Value second, int dim) {
    return e_.Op("cat", {ListOf(std::array{first, second}), dim});
  }

  // It undoes itself.
  Value WithOthers(Value whole, int dim, bool has_gradient) {
    const auto [first, second] = Of(whole, dim, has_gradient);
    return Joined(first, second, dim);
  }

  Value Swapped(Value half, bool has_gradient) {
    for (int axis : parts_.axes) {
      half =
          e_.Exchange(half, {{axis},
                             parts_.mesh[axis],
                             CollectiveKind::kMirror,
                             has_gradient ? CollectiveKind::kMirror : CollectiveKind::kIdentity});
    }
    return half;
  }

 private:
  Value keys_;
  int64_t in_keys_;  // How many devices' parts the keys have.
  const Parts& parts_;
  Emitter& e_;
};

bool IsTrained(const Call& call) {
  return call.is_trained[0] || call.is_trained[1] || call.is_trained[2];
}

Value AttendFromHalves(const Call& call, const Parts& parts, Emitter& e) {
  Halves halves(call, parts, e);
  const auto attend = [&](Value queries, bool is_others) {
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

std::vector<Arg> ArgsOf(const Node& node) {
  std::vector<Arg> args;
  args.reserve(node.args.size());
  for (const Argument& each : node.args) args.emplace_back(each.name, each);
  return args;
}

Value AttendToRuns(const Call& call, const Parts& /*parts*/, Emitter& e) {
  return e.Op("meshplan::masked_attention", ArgsOf(call.node), 2);
}

Value AttendToRunsFromHalves(const Call& call, const Parts& parts, Emitter& e) {
  std::vector<Arg> args = ArgsOf(call.node);
  Halves halves(call, parts, e);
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

// Liu et al. 2023. No device has all keys. In each step it attends to one device's part, and passes
// that on meanwhile. Keys swap their halves as the queries do, so each step has equal work for all.
// In backward the parts go round again, each followed by the sum of its gradients.
class Ring {
 public:
  Ring(const Call& call, const Parts& parts, Emitter& e)
      : call_(call), parts_(parts), e_(e), halves_(call, parts, e) {}

  // From the run of keys that each of the device's queries sees. It emits two outputs.
  Value Run(Value first, Value end) {
    runs_ = {halves_.WithOthers(first, -1, false), halves_.WithOthers(end, -1, false)};
    const std::vector<Value> sources = {
        halves_.WithOthers(call_.Tensor("query"), -2, call_.is_trained[0]),
        InOrder("key", call_.is_trained[1]), InOrder("value", call_.is_trained[2])};
    for (size_t i = 0; i < sources.size(); ++i) own_[i] = e_.Op("detach", {sources[i]});
    Forward();
    Value result = e_.Op("alias", {out_});  // In backward, this one stands for its gradient.
    if (IsTrained(call_))
      result = e_.WithBackward(result, sources, [&](Value given) { return Backward(given); });
    result = e_.Op("alias", {halves_.WithOthers(result, -2, IsTrained(call_))});
    e_.Op("alias", {logsumexp_});
    return result;
  }

 private:
  using Pair = std::array<Value, 2>;

  Value InOrder(std::string_view name, bool has_gradient) {
    const auto [first, second] = halves_.Of(call_.Tensor(name), -2, has_gradient);
    return e_.Op("meshplan::halves_in_order", {first, second, parts_.own(), parts_.count()});
  }

  Pair PassedOn(const Pair& pair) {
    const Collective shift{.axes = parts_.axes,
                           .size = static_cast<int>(parts_.count()),
                           .forward = CollectiveKind::kShift,
                           .overlaps = true};
    return {e_.Exchange(pair[0], shift), e_.Exchange(pair[1], shift)};
  }

  // Calls `attend` for each step, with the arguments of masked attention.
  void GoRound(
      absl::FunctionRef<void(int64_t step, std::vector<Arg> args, const Pair& runs)> attend) {
    // For the time model: how many keys a query sees in one step.
    int64_t seen =
        call_.operands[1][2].bound() * parts_.count() / (call_.Bool("is_causal") ? 2 : 1);
    for (int64_t limit : {call_.Int("window"), call_.Int("document_length")})
      seen = limit > 0 ? std::min(seen, limit) : seen;
    const Arg none = Argument::None();
    Pair part = {own_[1], own_[2]};
    for (int64_t step = 0; step < parts_.count(); ++step) {
      const Pair next = step + 1 < parts_.count() ? PassedOn(part) : part;
      Pair runs = runs_;
      for (Value& each : runs)
        each = e_.Op("meshplan::places_in_part", {each, parts_.own(), parts_.count(), step});
      attend(step,
             {own_[0], part[0], part[1], runs[0], runs[1], none, none, *call_.node.Find("scale"),
              false, 0, seen / parts_.count() + 1},
             runs);
      part = next;
    }
  }

  void Forward() {
    GoRound([&](int64_t step, const std::vector<Arg>& args, const Pair& runs) {
      const Value out = e_.Op("meshplan::masked_attention", args, 2);
      const Value wide = e_.Op("to.dtype", {out, DType::kFloat32});
      const Value logsumexp =
          e_.Op("meshplan::logsumexp_of_runs", {Value{out.id + 1}, runs[0], runs[1]});
      out_ = step == 0
                 ? wide
                 : e_.Op("meshplan::merged_attention", {out_, logsumexp_, wide, logsumexp}, 2);
      logsumexp_ = step == 0 ? logsumexp : Value{out_.id + 1};
    });
    out_ = e_.Op("to.dtype", {out_, call_.dtype});
  }

  std::vector<Value> Backward(Value given) {
    std::vector<Value> sums(own_.size());
    GoRound([&](int64_t step, std::vector<Arg> args, const Pair& /*runs*/) {
      args.insert(args.begin(), {given, out_, logsumexp_});
      const Value first = e_.Op("meshplan::masked_attention_backward", args, 3);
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
  Pair runs_{};
  std::array<Value, 3> own_{};  // Query, key and value, without a history.
  Value out_{}, logsumexp_{};
};

Value AttendInRing(const Call& call, const Parts& parts, Emitter& e) {
  if (call.Has("first")) return Ring(call, parts, e).Run(call.Tensor("first"), call.Tensor("end"));
  const Value end = e.Op("meshplan::causal_ends", {call.Tensor("query"), parts.own()});
  return Ring(call, parts, e).Run(e.Op("zeros_like", {end}), end);
}

bool PlaceInRing(const Rule& rule, const Mesh& mesh, Strategy& strategy) {
  const int axis = strategy.lowered_axes.front();
  const int64_t length = rule.factors[rule.operands[0][2].front()].size.bound();
  strategy.operands[1][axis] = strategy.operands[2][axis] = strategy.operands[0][axis];
  return strategy.lowered_axes.size() == 1 && mesh[axis] <= kTuning.max_ring_devices &&
         length % (2 * int64_t{mesh[axis]}) == 0 && length / mesh[axis] >= kTuning.min_ring_queries;
}

// A ring runs masked attention's kernels, on parts whose sizes are always the same.
bool SuitsRing(const Call& call) {
  const Sizes &query = call.operands[0], &key = call.operands[1];
  return query.size() == 4 && key.size() == 4 && key == call.operands[2] && key[0] == query[0] &&
         key[1].Divides(query[1]) && !query[2].varies() &&
         query[2].bound() >= 2 * kTuning.min_ring_queries && call.dtype.bytes() <= 4 &&
         !call.node.autocast && !call.Has("keys");
}

constexpr Implementation kRing = {
    .name = "ring_attention", .emit = AttendInRing, .moves_rows = true, .place = PlaceInRing};

Implementation Balanced(Emit emit) {
  return {.name = "balanced_attention", .emit = emit, .moves_rows = true};
}

}  // namespace

void SplitCausalAttention(const Call& call, Rule& rule) {
  rule.Lower(rule.operands[0].end()[-2], AttendFromOwnQueries);
  if (call.Real("dropout_p") > 0) return;
  rule.implementations.emplace_back(Balanced(AttendFromHalves));
  if (SuitsRing(call)) rule.implementations.emplace_back(kRing);
}

void SplitMaskedAttention(const Call& call, Rule& rule) {
  // Windows and short documents give all devices the same work anyway.
  const bool is_uneven =
      call.Bool("is_causal") && call.Int("window") == 0 && call.Int("document_length") == 0;
  if (is_uneven || SuitsRing(call)) rule.Lower(rule.operands[0][2], AttendToRuns);
  if (is_uneven) rule.implementations.emplace_back(Balanced(AttendToRunsFromHalves));
  if (SuitsRing(call)) rule.implementations.emplace_back(kRing);
}

}  // namespace meshplan

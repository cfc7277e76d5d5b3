// Routed experts. A device has a part of every expert, or whole ones, or a part of some.
//
// Where an axis deals out the experts, each device queues its tokens' choices by the device that
// has the expert. One round sends the same number of places of each queue, runs the experts on
// what arrives, and sends the results back:
//
//     queue for device 0:  a c d . |
//     queue for device 1:  b e f g | h i
//                          the room  later rounds
//
// The room is a little more than an even share. What exceeds it takes later rounds, which save
// nothing. So no token is dropped, and no routing needs more memory than the plan has counted.
//
// Along several axes, a token that has many choices would cross the outermost several times. So it
// may be gathered along that one instead, and each group then queues only its own experts' choices.

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/base/tuning.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

constexpr int kFirstOfExperts = 3;
constexpr std::string_view kGroupedLinearOp = "meshplan.grouped_linear";

std::vector<Value> OperandsOf(const Call& call) {
  std::vector<Value> operands;
  for (ValueId id : call.node.Operands()) operands.push_back({id});
  return operands;
}

bool HasGradient(const Call& call) { return std::ranges::count(call.is_trained, true) > 0; }

// Copies the node's body for so many rows, one for each choice. What lies between its last two
// products is the activation, which becomes one block if the implementation compiles.
Value RunBody(const Call& call, const std::vector<Value>& operands, int64_t rows, Emitter& e) {
  const Graph& body = *call.node.body;
  std::map<ValueId, ValueId> made;
  for (size_t i = 0; i < operands.size(); ++i) made[body.inputs[i].value] = operands[i].id;
  const auto after_product = [&](auto end) {  // The last one before `end`.
    while (std::prev(end)->op != kGroupedLinearOp) --end;
    return end;
  };
  const auto second = after_product(body.nodes.end()) - 1;
  auto next = body.nodes.begin();
  for (const auto activation = after_product(second); next != activation; ++next)
    e.Copy(*next, made);
  if (call.implementation.compiles) {
    const ValueId activated = second->Operands().front();
    const TensorType type{call.operand_dtypes[kFirstOfExperts + 1],
                          {rows, call.operands[kFirstOfExperts + 1][1].bound()}};
    const auto activate = [&] {
      for (; next != second; ++next) e.Copy(*next, made);
      return std::vector{Value{made.at(activated)}};
    };
    const Value block = e.Compiled({type}, activate, /*has_gradient=*/true).front();
    made[activated] = block.id;
  }
  for (; next != body.nodes.end(); ++next) e.Copy(*next, made);
  return {made.at(body.outputs.front())};
}

class Dispatcher {
 public:
  // `operands` stand for the call's, and have so many tokens.
  Dispatcher(const Call& call, std::vector<Value> operands, int64_t tokens, const Parts& parts,
             Emitter& emitter)
      : call_(call),
        operands_(std::move(operands)),
        tokens_(tokens),
        parts_(parts),
        e_(emitter),
        own_experts_(call.operands[kFirstOfExperts][0].bound()) {}

  Value Run() {
    order_ = e_.Op("meshplan::queues", {operands_[1], own_experts_, parts_.count()}, 2);
    borders_ = {order_.id + 1};
    const Value longest = e_.Op("amax", {e_.Op("diff", {borders_}), Shape{0}, true});
    const Value lengths = e_.Convert(longest, parts_.Placed(AxisPlacement::kShard),
                                     parts_.Placed(AxisPlacement::kReplicate), parts_.mesh, false);
    const int64_t room = Room(), each = LaterRoundSize(room);
    const auto [places, later] =
        e_.LaterRounds(lengths, room, [&](Value own) { return Round(own, each); });
    return e_.Op("add.Tensor", {Round(places, room), later});
  }

 private:
  // A token has each expert once, and a queue's length varies by about its square root.
  int64_t Room() const {
    const int64_t tokens = call_.operands[1][0].bound(), choices = call_.operands[1][1].bound();
    const double even = 1.0 * tokens * choices / parts_.count();
    const auto wanted =
        static_cast<int64_t>(std::ceil(even * kTuning.expert_room + 2 * std::sqrt(even)));
    return std::clamp<int64_t>(wanted, 1,
                               std::max<int64_t>(tokens_ * std::min(choices, own_experts_), 1));
  }

  // After a gather, only some of a token's choices are this group's.
  RoutedTokens Routed() const {
    const double groups = 1.0 * tokens_ / std::max<int64_t>(call_.operands[1][0].bound(), 1);
    return {call_.operands[1][1].bound() / std::max(groups, 1.0),
            1.0 * tokens_ / (parts_.count() * (Room() + 1))};
  }

  // Part i of its rows goes to device i, and part i of the result comes from there.
  Value Exchanged(Value rows, bool has_gradient) {
    const Value parts = e_.Op("unflatten.int", {rows, 0, Shape{1, parts_.count(), -1}});
    const CollectiveKind kind = CollectiveKind::kAllToAll;
    const Value arrived =
        e_.Exchange(parts, {.axes = parts_.axes,
                            .size = static_cast<int>(parts_.count()),
                            .forward = kind,
                            .backward = has_gradient ? kind : CollectiveKind::kIdentity,
                            .target = {.dim = 1},
                            .routed = Routed()});
    return e_.Op("flatten.using_ints", {arrived, 0, 2});
  }

  // Sums rows by their tokens. Compiled, it never holds a row for each of a token's choices.
  Value SumByToken(Value rows, Value choices, DType dtype, const Size& width) {
    const auto sum = [&] {
      return std::vector{e_.Op("meshplan::sum_of_choices", {rows, choices, operands_[1]})};
    };
    const TensorType type{dtype, {tokens_, width.bound()}};
    return (call_.implementation.compiles ? e_.Compiled({type}, sum) : sum()).front();
  }

  // It takes at most `count` places of each queue.
  Value Round(Value places, int64_t count) {
    const Value experts = operands_[1];
    const Value choices = e_.Op("meshplan::choices_at", {order_, borders_, places});
    const Value tokens = e_.Op("floor_divide.Scalar", {choices, call_.operands[1][1].bound()});
    const auto by_place = [&](Value each) {
      return e_.Op("meshplan::rows_or_zeros", {each, tokens});
    };
    const auto gradient_by_token = [&](Value each) {
      return SumByToken(each, choices, call_.operand_dtypes[0], call_.operands[0][1]);
    };
    const auto result_by_token = [&](Value each) {
      // The last place is empty, and the sum needs zeros there. Its gate of 0 may not ensure that.
      if (!call_.Bool("gates_result"))
        each =
            e_.Op("constant_pad_nd", {e_.Op("slice.Tensor", {each, 0, 0, -1}), Shape{0, 0, 0, 1}});
      return SumByToken(each, choices, call_.dtype, call_.outputs[0][1]);
    };
    const auto sent = [&](Value each, bool has_gradient) {  // It has one number for each choice.
      const Value column = e_.Op("unsqueeze", {e_.Op("flatten.using_ints", {each}), 1});
      return Exchanged(e_.Op("meshplan::rows_or_zeros", {column, choices}), has_gradient);
    };
    std::vector<Value> operands = operands_;
    operands[1] = e_.Op("remainder.Scalar", {sent(experts, false), own_experts_});
    operands[2] = sent(operands[2], call_.is_trained[2]);
    // The rows go last, so that where slices take turns nothing small waits behind another's.
    operands[0] =
        Exchanged(e_.WithTranspose(operands[0], by_place, gradient_by_token), call_.is_trained[0]);
    const Value results = RunBody(call_, operands, parts_.count() * (count + 1), e_);
    return e_.WithTranspose(Exchanged(results, HasGradient(call_)), result_by_token, by_place);
  }

  const Call& call_;
  const std::vector<Value> operands_;
  const int64_t tokens_;
  const Parts& parts_;
  Emitter& e_;
  const int64_t own_experts_;
  Value order_{}, borders_{};
};

Value GatherAndDispatch(const Call& call, const Parts& parts, Emitter& e) {
  const Parts groups{parts.mesh, {parts.axes.front()}};
  const Parts group{parts.mesh, Axes(parts.axes.begin() + 1, parts.axes.end())};
  const Placement apart = groups.Placed(AxisPlacement::kShard);
  std::vector<Value> operands = OperandsOf(call);
  for (int i = kFirstOfExperts - 1; i >= 0; --i) {
    operands[i] = e.Convert(operands[i], apart, groups.Placed(AxisPlacement::kBroadcast),
                            parts.mesh, call.is_trained[i]);
  }
  // Other groups' experts then fall outside every queue.
  const int64_t experts_in_group = group.count() * call.operands[kFirstOfExperts][0].bound();
  operands[1] = e.Op("sub.Scalar", {operands[1], experts_in_group, /*alpha=*/groups.own()});
  const int64_t tokens = groups.count() * call.operands[1][0].bound();
  const Value terms = Dispatcher(call, std::move(operands), tokens, group, e).Run();
  return e.Convert(terms, groups.Placed(AxisPlacement::kPartial), apart, parts.mesh,
                   HasGradient(call));
}

Value RunExperts(const Call& call, const Parts& parts, Emitter& emitter) {
  const Size &tokens = call.operands[1][0], &choices = call.operands[1][1];
  if (parts.axes.empty())
    return RunBody(call, OperandsOf(call), (tokens * choices).bound(), emitter);
  if (parts.axes.size() > 1 && !tokens.varies() &&
      IsGatheringCheaper(parts.mesh[parts.axes.front()], choices.bound()))
    return GatherAndDispatch(call, parts, emitter);
  return Dispatcher(call, OperandsOf(call), tokens.bound(), parts, emitter).Run();
}

}  // namespace

std::optional<Rule> RoutedExpertsRule(const Call& call) {
  const std::string& gating = std::get<std::string>(call.node.Find("gating")->data);
  // Either a second matrix or a bias may have the columns of the first matrix.
  const bool is_apart = gating == "apart", has_first_bias = call.Bool("has_first_bias");
  const bool has_second_bias =
      call.operands.size() > kFirstOfExperts + 2 + (is_apart || has_first_bias);
  std::optional<Rule> rule = Einsum(
      call, absl::StrCat("t _, t _, t _, _ _ _, _ f _", is_apart ? ", _ _ _" : "",
                         has_first_bias ? ", _ _" : "", has_second_bias ? ", _ _" : "", " -> t _"));
  if (!rule) return rule;
  Rule::Dimension columns = rule->operands[kFirstOfExperts + 1][1];
  if (!gating.empty() && !is_apart) {
    columns.insert(gating == "halves" ? columns.begin() : columns.end(),
                   rule->AddFactor(2, /*whole=*/true).front());
  }
  rule->operands[kFirstOfExperts].back() = columns;
  if (is_apart || has_first_bias) rule->operands[kFirstOfExperts + 2].back() = columns;
  if (has_second_bias) rule->addend = static_cast<int>(call.operands.size()) - 1;
  rule->first_of_experts = kFirstOfExperts;
  rule->lower = RunExperts;
  rule->implementations = {
      Implementation{.name = "routed_experts", .emit = RunExperts, .compiles = call.node.compiles}};
  return rule;
}

}  // namespace meshplan

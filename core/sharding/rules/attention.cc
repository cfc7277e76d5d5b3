#include <algorithm>
#include <array>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/sharding/rules/rules.h"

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
      : keys_(call.Tensor("key")), parts_(parts), e_(e) {}

  // The device's own first half, and the other's second.
  std::pair<Value, Value> Of(Value whole, int dim, bool has_gradient) {
    const Value first = e_.Op("meshplan::halves", {whole, dim, keys_, parts_.count()}, 2);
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
      half = e_.Op("meshplan::collective", {{"self", half}});
      e_.last().collective = {axis, parts_.mesh[axis], CollectiveKind::kMirror,
                              has_gradient ? CollectiveKind::kMirror : CollectiveKind::kIdentity};
    }
    return half;
  }

 private:
  Value keys_;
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

Implementation Balanced(Emit emit) {
  return {.name = "balanced_attention", .emit = emit, .moves_rows = true};
}

// Finds the rule of equal head counts, then gives each key head its group of query heads.
std::optional<Rule> Grouped(const Call& call, std::string_view pattern) {
  const Sizes &keys = call.operands[1], &values = call.operands[2];
  if (keys.size() < 3 || values.size() < 3 || keys.end()[-3] != values.end()[-3]) return {};
  const Size heads = call.operands[0].end()[-3], key_heads = keys.end()[-3];
  if (!key_heads.Divides(heads)) return {};
  Call ungrouped = call;
  ungrouped.operands[1].end()[-3] = ungrouped.operands[2].end()[-3] = 1;
  std::optional<Rule> rule = Einsum(ungrouped, pattern);
  if (!rule || key_heads == 1) return rule;
  const Rule::Dimension head = rule->operands[0].end()[-3], key_head = rule->AddFactor(key_heads);
  Rule::Dimension grouped = rule->AddFactor(heads / key_heads);
  grouped.insert(grouped.begin(), key_head.front());
  rule->factors[head.front()].whole = true;  // No dimension has it any more.
  for (auto* tensors : {&rule->operands, &rule->outputs}) {
    for (Rule::Tensor& tensor : *tensors) std::ranges::replace(tensor, head, grouped);
  }
  rule->operands[1].end()[-3] = rule->operands[2].end()[-3] = key_head;
  return rule;
}

// Every query needs all keys and values of its head.
std::optional<Rule> Attention(const Call& call) {
  const bool is_causal = call.Bool("is_causal");
  const Size& rows = call.operands[0].end()[-2];
  const bool splits = !is_causal || (call.operands.size() == 3 && rows.digits().size() == 1 &&
                                     rows == call.operands[1].end()[-2]);
  const std::string queries = splits ? "... q _" : "... _ _";
  const std::string pattern =
      absl::StrCat(queries, ", ... _ _, ... _ _, ", queries, " -> ", queries);
  std::optional<Rule> rule =
      call.rank() >= 3 && call.Bool("enable_gqa") ? Grouped(call, pattern) : Einsum(call, pattern);
  if (!rule || !is_causal || !splits) return rule;
  rule->Lower(rule->operands[0].end()[-2], AttendFromOwnQueries);
  if (call.Real("dropout_p") == 0) rule->implementations.emplace_back(Balanced(AttendFromHalves));
  return rule;
}

// A query brings its own run of keys, so any split of the queries will do.
std::optional<Rule> MaskedAttention(const Call& call) {
  if (call.rank() != 4) return std::nullopt;
  std::string pattern = "b h q _, b h _ _, b h _ _, b q, b q";
  absl::StrAppend(&pattern, call.Has("keys") ? ", b _" : "", call.Has("groups") ? ", b q" : "");
  const Argument* terms = call.node.Find("terms");
  size_t operand = 5 + call.Has("keys") + call.Has("groups");
  const size_t tables = operand + (terms ? std::get<Argument::List>(terms->data).size() : 0);
  for (; operand < tables; ++operand) absl::StrAppend(&pattern, ", b h q _");
  for (; operand < call.operands.size(); ++operand) {
    pattern += ",";
    for (size_t dim = 0; dim < call.operands[operand].size(); ++dim) pattern += " _";
  }
  std::optional<Rule> rule = Grouped(call, absl::StrCat(pattern, " -> b h q _, b h q"));
  // Windows and short documents give all devices the same work anyway.
  const Size& queries = call.operands[0][2];
  const bool is_uneven =
      call.Bool("is_causal") && call.Int("window") == 0 && call.Int("document_length") == 0;
  if (!rule || !is_uneven || terms || call.Has("groups") || queries != call.operands[1][2] ||
      queries.digits().size() != 1)
    return rule;
  rule->Lower(rule->operands[0][2], AttendToRuns);
  rule->implementations.emplace_back(Balanced(AttendToRunsFromHalves));
  return rule;
}

}  // namespace

RuleTable AttentionRules() {
  return {
      {"aten.scaled_dot_product_attention", Attention},
      {kMaskedAttentionOp, MaskedAttention},
      {"meshplan.gated_delta_rule",
       Einsum("b h _ _, b h _ _, b h _ _, b h _ _, b h _ _ -> b h _ _")},
      {"meshplan.linear_recurrence", Einsum("b _ c _, b _ c _ -> b _ c _")},
  };
}

}  // namespace meshplan

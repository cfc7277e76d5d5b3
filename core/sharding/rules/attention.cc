#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "core/sharding/attention/kernels.h"
#include "core/sharding/attention/split.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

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
  if (!rule) return rule;
  OfferAttentionKernels(call, *rule);
  if (is_causal && splits) SplitCausalAttention(call, *rule);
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
  const Size& queries = call.operands[0][2];
  if (rule && !terms && !call.Has("groups") && queries == call.operands[1][2] &&
      queries.digits().size() == 1)
    SplitMaskedAttention(call, *rule);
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
      {"meshplan.state_space", Einsum("b _ g _, b _ g _, b _ g h, b _ g h _ -> b _ g h _")},
  };
}

}  // namespace meshplan

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

std::optional<Rule> WithAddend(std::optional<Rule> rule, int operand) {
  if (rule && operand < rule->operands.size()) rule->addend = operand;
  return rule;
}

std::optional<Rule> Linear(const Call& call) {
  return WithAddend(Einsum(call, "... k, n k, n -> ... n"), 2);
}

std::optional<Rule> Addmm(const Call& call) {
  const char* bias = call.rank() == 2 ? "m n" : call.rank() == 1 ? "n" : "";
  return WithAddend(Einsum(call, absl::StrCat(bias, ", m k, k n -> m n")), 0);
}

std::optional<Rule> Matmul(const Call& call) {
  if (call.operands.back().size() == 1) return Einsum(call, "... k, k -> ...");
  if (call.rank() == 1) return Einsum(call, "k, ... k n -> ... n");
  return Einsum(call, "... m k, ... k n -> ... m n");
}

RuleMaker Convolution(const std::string& window) {
  return [window](const Call& call) {
    const std::string in = call.Int("groups") == 1 ? "c" : "_", out = in == "c" ? "o" : "_";
    const std::string pattern = absl::StrCat("n ", in, window, ", ", out, " ", in, window, ", ",
                                             out, " -> n ", out, window);
    return WithAddend(Einsum(call, pattern), 2);
  };
}

// Queries split freely unless the kernel makes the causal mask, which it aligns to its first query.
std::optional<Rule> Attention(const Call& call) {
  const std::string rows = call.Bool("is_causal") ? "_" : "q";
  const std::string queries = absl::StrCat("... ", rows, " _");
  const std::string pattern =
      absl::StrCat(queries, ", ... _ _, ... _ _, ", queries, " -> ", queries);
  if (call.rank() < 3 || !call.Bool("enable_gqa")) return Einsum(call, pattern);

  // Grouped queries: find the rule of equal head counts, then give each key head its group.
  const Shape &keys = call.operands[1], &values = call.operands[2];
  if (keys.size() < 3 || values.size() < 3 || keys.end()[-3] != values.end()[-3]) return {};
  const int64_t heads = call.operands[0].end()[-3], key_heads = keys.end()[-3];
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

}  // namespace

RuleTable MatmulRules() {
  return {
      {"aten.addmm", Addmm},
      {"aten.bmm", Einsum("b m k, b k n -> b m n")},
      {"aten.conv1d", Convolution(" _")},
      {"aten.conv2d", Convolution(" _ _")},
      {"aten.conv3d", Convolution(" _ _ _")},
      {"aten.linear", Linear},
      {"aten.matmul", Matmul},
      {"aten.mm", Einsum("m k, k n -> m n")},
      {"aten.outer", Einsum("m, n -> m n")},
      {"aten.scaled_dot_product_attention", Attention},
  };
}

}  // namespace meshplan

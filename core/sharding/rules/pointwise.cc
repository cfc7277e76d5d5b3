#include <algorithm>

#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

// An op that fills a tensor of a given size.
std::optional<Rule> Fill(const Call& call) {
  Rule rule = WholeRule(call);
  for (const Rule::Dimension& dim : rule.outputs.front()) {
    for (int factor : dim) rule.factors[factor].whole = rule.factors[factor].size == 0;
  }
  rule.localize = SetSize;
  return rule;
}

}  // namespace

std::optional<Rule> Pointwise(const Call& call) {
  // An operand that only lends its dtype may be larger than the result. That is no sum.
  if (call.outputs.empty()) return std::nullopt;
  const Shape& result = call.outputs.front();
  const auto broadcasts = [&](const Shape& shape) {
    return shape.size() <= result.size() &&
           std::equal(shape.rbegin(), shape.rend(), result.rbegin(),
                      [](int64_t size, int64_t full) { return size == 1 || size == full; });
  };
  return std::ranges::all_of(call.operands, broadcasts) ? WholeAlong(call, 0, 0) : std::nullopt;
}

RuleTable PointwiseRules() {
  return {
      {"aten.__and__", Pointwise},
      {"aten.__or__", Pointwise},
      {"aten.__xor__", Pointwise},
      {"aten._to_copy", Pointwise},
      {"aten.alias", Pointwise},
      {"aten.clone", Pointwise},
      {"aten.contiguous", Pointwise},
      {"aten.detach", Pointwise},
      {"aten.dropout", Pointwise},
      {"aten.elu", Pointwise},
      {"aten.floor_divide", Pointwise},
      {"aten.full_like", Pointwise},
      {"aten.gelu", Pointwise},
      {"aten.hardsigmoid", Pointwise},
      {"aten.hardswish", Pointwise},
      {"aten.leaky_relu", Pointwise},
      {"aten.lift_fresh_copy", Pointwise},
      {"aten.masked_fill", Pointwise},
      {"aten.ones_like", Pointwise},
      {"aten.rand_like", Pointwise},
      {"aten.randn_like", Pointwise},
      {"aten.relu6", Pointwise},
      {"aten.rsub", Pointwise},
      {"aten.selu", Pointwise},
      {"aten.softplus", Pointwise},
      {"aten.square", Pointwise},
      {"aten.to", Pointwise},
      {"aten.where", Pointwise},
      {"aten.zeros_like", Pointwise},

      {"aten.full", Fill},
      {"aten.ones", Fill},
      {"aten.zeros", Fill},

      {"aten.arange", WholeRule},
      {"aten.eye", WholeRule},
      {"aten.linspace", WholeRule},
      {"aten.rand", WholeRule},
      {"aten.randn", WholeRule},
      {"aten.scalar_tensor", WholeRule},
  };
}

}  // namespace meshplan

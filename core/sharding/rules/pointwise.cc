#include <algorithm>

#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

// An op that fills a tensor of a given size.
std::optional<Rule> Fill(const Call& call) {
  Rule rule = WholeRule(call);
  for (const Rule::Dimension& dim : rule.outputs.front()) {
    for (int factor : dim) rule.factors[factor].whole = rule.factors[factor].size.bound() == 0;
  }
  rule.localize = SetSize;
  return rule;
}

// It has one slope, or one for each channel.
std::optional<Rule> Prelu(const Call& call) {
  return call.rank() < 2 ? Pointwise(call) : Einsum(call, "n c ..., c -> n c ...");
}

// It drops whole channels.
std::optional<Rule> ChannelDropout(const Call& call) { return WholeAlong(call, 2, call.rank()); }

}  // namespace

std::optional<Rule> Pointwise(const Call& call) {
  // An operand that only lends its dtype may be larger than the result. That is no sum.
  if (call.outputs.empty()) return std::nullopt;
  const Sizes& result = call.outputs.front();
  const auto broadcasts = [&](const Sizes& shape) {
    return shape.size() <= result.size() &&
           std::equal(shape.rbegin(), shape.rend(), result.rbegin(),
                      [](const Size& size, const Size& full) {
                        return size == 1 || size.bound() == full.bound();
                      });
  };
  return std::ranges::all_of(call.operands, broadcasts) ? WholeAlong(call, 0, 0) : std::nullopt;
}

// An op that computes element by element needs no row: the trace says that it is pointwise. These
// only split as such an op does. They are views, casts or fills, and have no elementwise cost.
RuleTable PointwiseRules() {
  return {
      {"aten._to_copy", Pointwise},
      {"aten.alias", Pointwise},
      {"aten.bernoulli", Pointwise},
      {"aten.contiguous", Pointwise},
      {"aten.detach", Pointwise},
      {"aten.empty_like", Pointwise},
      {"aten.fill", Pointwise},
      {"aten.full_like", Pointwise},
      {"aten.imag", Pointwise},
      {"aten.lift_fresh_copy", Pointwise},
      {"aten.normal_functional", Pointwise},
      {"aten.ones_like", Pointwise},
      {"aten.rand_like", Pointwise},
      {"aten.randn_like", Pointwise},
      {"aten.real", Pointwise},
      {"aten.rrelu", Pointwise},
      {"aten.to", Pointwise},
      {"aten.uniform", Pointwise},
      {"aten.cauchy", Pointwise},
      {"aten.exponential", Pointwise},
      {"aten.geometric", Pointwise},
      {"aten.log_normal", Pointwise},
      {"aten.zeros_like", Pointwise},

      {"aten.feature_alpha_dropout", ChannelDropout},
      {"aten.feature_dropout", ChannelDropout},
      {"aten.prelu", Prelu},

      {"aten.full", Fill},
      {"aten.ones", Fill},
      {"aten.zeros", Fill},
  };
}

}  // namespace meshplan

#ifndef MESHPLAN_CORE_SHARDING_RULES_RULES_H_
#define MESHPLAN_CORE_SHARDING_RULES_RULES_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "core/sharding/rule.h"

namespace meshplan {

// The factor rule of a node, if there is one. An op that PyTorch tags as pointwise needs no row.
std::optional<Rule> FindRule(const Call& call, bool is_pointwise);

// The rules of one family of ops, for all overloads of each.
using RuleTable = std::vector<std::pair<std::string_view, RuleMaker>>;

RuleTable PointwiseRules();
RuleTable ViewRules();
RuleTable IndexingRules();
RuleTable MatmulRules();
RuleTable ReductionRules();

// All tensors are broadcast against each other.
std::optional<Rule> Pointwise(const Call& call);

// The same, but dimensions `begin` to before `end` of the first operand stay whole, and so may have
// other sizes in the other tensors.
std::optional<Rule> WholeAlong(const Call& call, int begin, int end);

// A `Rule::localize` for an op whose argument "size" is the shape of its output.
void SetSize(Node& node, const Shape& shape);

// The values of a loss's argument "reduction".
inline constexpr int64_t kNoReduction = 0, kMeanReduction = 1, kSumReduction = 2;

// The labels 0 to `rank` - 1.
Labels Iota(int rank);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SHARDING_RULES_RULES_H_

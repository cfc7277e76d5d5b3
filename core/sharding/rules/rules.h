// The table of factor rules, and the pieces that they are built from. Each file beside this one has
// the rows of one family of ops.

#ifndef MESHPLAN_CORE_SHARDING_RULES_RULES_H_
#define MESHPLAN_CORE_SHARDING_RULES_RULES_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/sharding/rule.h"

namespace meshplan {

// The factor rule of a node, if there is one. A pointwise op needs no row, and neither does one
// without operands.
std::optional<Rule> FindRule(const Call& call, bool is_pointwise);

// How an op's result depends on some of its operands, the terms, while the others stay fixed.
enum class Linearity {
  kNone,    // There are no terms, or it is neither of these.
  kAffine,  // The mean of results is the result of the means.
  kLinear,  // The sum of results is the result of the sums, too.
};

// `is_term` is by operand. The node's arguments are bound.
Linearity LinearityIn(const Node& node, const std::vector<bool>& is_term);

// Rules by op, for all overloads of each.
using RuleTable = absl::flat_hash_map<std::string_view, RuleMaker>;

const RuleTable& AllRules();

// The families that it is made of.
RuleTable AttentionRules();
RuleTable IndexingRules();
RuleTable LossRules();
RuleTable MatmulRules();
RuleTable NormRules();
RuleTable PointwiseRules();
RuleTable ReductionRules();
RuleTable SpatialRules();
RuleTable ViewRules();

// Of `kLinearCrossEntropyOp`.
std::optional<Rule> ChunkedLossRule(const Call& call);

// Of `kTiledOp`.
std::optional<Rule> TiledRule(const Call& call);

// Of `kRoutedExpertsOp`.
std::optional<Rule> RoutedExpertsRule(const Call& call);

// Whether a token with so many choices should rather go once to each of these groups of experts.
// That must halve its traffic, since each group then sums over all of its choices.
inline bool IsGatheringCheaper(int64_t groups, int64_t choices) { return 2 * groups <= choices; }

// A linear layer whose products run in float8.
Value LinearInFp8(const Call& call, const Parts& parts, Emitter& emitter);
inline constexpr Implementation kInFp8 = {.name = "fp8", .emit = LinearInFp8};

// Such layers can have their input gathered as they multiply it, in half the bytes. `own` is the
// device's part of it. The result has no values, and only they may read it.
bool GathersInFp8(const TensorType& own, const Collective& collective);
Value GatheredInFp8(Value part, const TensorType& own, const Collective& gather, bool trains_weight,
                    Emitter& emitter);

// So can their weight, by its group. This gives them what that has gathered, or gives any other
// reader those values in `dtype`.
void ShareFp8Weight(Value weight, Emitter& emitter);
Value WidenedFp8Weight(Value weight, DType dtype, Emitter& emitter);

// All tensors are broadcast against each other.
std::optional<Rule> Pointwise(const Call& call);

// The same, but dimensions `begin` to before `end` of the first operand stay whole, and so may have
// other sizes in the other tensors.
std::optional<Rule> WholeAlong(const Call& call, int begin, int end);

// All tensors have one rank. The dimensions that this argument lists stay whole, or all if it lists
// none.
RuleMaker Along(std::string_view argument);

// Makes that operand the rule's addend, if the call has it.
std::optional<Rule> WithAddend(std::optional<Rule> rule, int operand);

// Lets whole dimensions be split together, between `groups` equal groups of their elements.
void SplitByGroups(Rule& rule, const std::vector<Rule::Dimension*>& dimensions, const Size& groups);

// Lets a whole dimension be split within each of its equal blocks, together with the `block`
// factor.
Rule::Dimension OfBlocks(Rule& rule, int64_t count, const Rule::Dimension& block);

// Of a dimension that is joined from equal parts or cut into them, as the rows of chosen and of
// rejected answers are, the most parts for which it splits within each.
inline constexpr int64_t kMaxBlocks = 4;

// Of the indices into a dimension of which each device has `size`: the local ones, and where they
// are another device's. There the local index is some valid one.
struct OwnIndices {
  OwnIndices(Value indices, int64_t size, const Parts& parts, Emitter& emitter);

  Value local, foreign;
};

// A `Rule::localize` for an op whose argument "size" is the shape of its output.
void SetSize(Node& node, const Sizes& shape);

// The values of a loss's argument "reduction".
inline constexpr int64_t kNoReduction = 0, kMeanReduction = 1, kSumReduction = 2;

// The labels 0 to `rank` - 1.
Labels Iota(int rank);

// The same with kWhole at `dims`, which may count from the end, or everywhere if there are none.
Labels WholeAt(int rank, const Shape& dims);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SHARDING_RULES_RULES_H_

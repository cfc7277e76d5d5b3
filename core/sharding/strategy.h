// The ways to run one node on a mesh, derived from its factor rule. For `a b, b c -> a c` on one
// axis they are: split nothing, split a, split c, or split b and leave a partial sum.

#ifndef MESHPLAN_CORE_SHARDING_STRATEGY_H_
#define MESHPLAN_CORE_SHARDING_STRATEGY_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "core/graph/placement.h"
#include "core/sharding/rule.h"

namespace meshplan {

// The block counts with which a dimension or a factor is worth splitting, ascending from 1. Rows
// that were viewed from (4, 128) as 512 have {1, 4}: the batch or the sequence.
using BlockCounts = absl::InlinedVector<int64_t, 3>;

// One way to run a node on a mesh: each axis splits one factor of its rule, or none.
struct Strategy {
  absl::InlinedVector<Placement, 3> operands, outputs;
  Axes split_axes;
  Axes lowered_axes;  // Those of them that split a lowered factor.
  std::optional<Implementation> implementation;

  bool is_lowered() const { return !lowered_axes.empty() || implementation; }
  bool operator==(const Strategy&) const = default;
};

// All strategies in which sizes divide evenly. The first splits nothing. `blocks` has an entry for
// each factor. With `pass_partial_gradients`, an axis that splits nothing may also leave the
// gradient unsummed, so that work on a parameter alone adds no reduction to that of its group.
std::vector<Strategy> Strategies(const Rule& rule, std::vector<BlockCounts> blocks,
                                 const Mesh& mesh, bool pass_partial_gradients);

// The strategy that keeps as many of the splits of its `operands` as the rule allows without its
// lowering. Earlier operands have their way first.
Strategy StrategyFollowing(const Rule& rule, absl::Span<const Placement> operands,
                           const Mesh& mesh);

// The same for the splits that are `wanted` of one output, on the axes that the operands have left.
Strategy StrategyFor(const Rule& rule, int output, const Placement& wanted, const Mesh& mesh,
                     absl::Span<const Placement> operands = {});

// All placements of a tensor but partial ones. The first is replicated. `blocks` has an entry for
// each dimension.
std::vector<Placement> Placements(const Shape& shape, const std::vector<BlockCounts>& blocks,
                                  const Mesh& mesh);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SHARDING_STRATEGY_H_

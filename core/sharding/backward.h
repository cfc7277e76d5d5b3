#ifndef MESHPLAN_CORE_SHARDING_BACKWARD_H_
#define MESHPLAN_CORE_SHARDING_BACKWARD_H_

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/graph/runner.h"
#include "core/sharding/model.h"
#include "core/sharding/rule.h"
#include "core/sharding/strategy.h"

// Shards the gradients that a model computes itself: the backward graphs of its nodes.
//
// Such a node may take its operands in any placements. Each op of its backward graph then follows
// its own operands, with collectives wherever its rule needs them, so the result is right whatever
// the code does. A hook that scales a gradient to norm 1, with the rows split over two devices:
//
//     g = the device's rows            g = the device's rows
//     n = norm(g)           becomes    n = norm(all_gather(g))
//     g / n                            g / n
//
// The search sees what those collectives cost, and so the node's own rule is only a guess at which
// splits are worth trying.
namespace meshplan {

// The backward graph of `node`, with its inputs typed as they are in `trace`.
Graph TypedBackward(const Node& node, const Trace& trace);

// The same as a model, without writes in place.
absl::StatusOr<Model> BackwardModel(const Node& node, const Trace& trace, Runner& runner);

// Leading dimensions that an operand shares with the one of the highest rank are split together.
Rule BackwardRule(const Call& call);

// What one device runs in backward for a node that is placed as `strategy` says.
Graph LowerBackward(const Model& backward, const Strategy& strategy, const Mesh& mesh);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SHARDING_BACKWARD_H_

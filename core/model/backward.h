// The gradients that a model computes itself, as with an `autograd.Function` or a hook. Such a node
// has a backward graph, which is sharded like any other.

#ifndef MESHPLAN_CORE_MODEL_BACKWARD_H_
#define MESHPLAN_CORE_MODEL_BACKWARD_H_

#include "core/graph/graph.h"
#include "core/runner/trace.h"
#include "core/sharding/rule.h"

namespace meshplan {

// The backward graph of `node`, with its inputs typed as they are in `trace`.
Graph TypedBackward(const Node& node, const Trace& trace);

// Leading dimensions that an operand shares with the one of the highest rank are split together.
// That is only a guess at which splits are worth trying: lowering makes any of them right, and the
// search sees what its collectives cost.
Rule BackwardRule(const Call& call);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_BACKWARD_H_

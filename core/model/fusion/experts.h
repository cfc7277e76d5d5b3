// Finds the two products of routed experts with the activation between them, and makes them one
// node. Only then can a token travel to its expert once, and come back once.
//
//     up = routed_linear(x, first, experts)           A bias for each expert may follow either.
//     inner = activation(up)                          Pointwise, on all of `up` or on two parts.
//     routed_linear(inner, second, experts, gates)
//
// The node's body also sorts the tokens only once, and applies the gates to `inner`, which is
// smaller to save than the result.

#ifndef MESHPLAN_CORE_MODEL_FUSION_EXPERTS_H_
#define MESHPLAN_CORE_MODEL_FUSION_EXPERTS_H_

#include "core/model/fusion/dataflow.h"

namespace meshplan {

// Appends a node that gives the output of `last`, if such experts end there.
bool AppendFusedExperts(const Node& last, const Dataflow& flow, Graph& graph);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_FUSION_EXPERTS_H_

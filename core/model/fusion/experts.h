// Finds the calls of `routed_linear` that capture makes of transformers' experts, and makes them an
// `ExpertLayer`.
//
//     up = routed_linear(x, first, experts)           A bias for each expert may follow either.
//     inner = activation(up)
//     routed_linear(inner, second, experts, gates)

#ifndef MESHPLAN_CORE_MODEL_FUSION_EXPERTS_H_
#define MESHPLAN_CORE_MODEL_FUSION_EXPERTS_H_

#include "core/model/fusion/dataflow.h"

namespace meshplan {

// Appends a node that gives the output of `last`, if such experts end there.
bool AppendFusedExperts(const Node& last, const Dataflow& flow, Graph& graph);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_FUSION_EXPERTS_H_

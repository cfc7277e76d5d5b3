// Finds an `embedding_bag` of a matrix of indices. PyTorch flattens that and adds offsets, which
// hides that each row is a bag of its own.

#ifndef MESHPLAN_CORE_MODEL_FUSION_BAGS_H_
#define MESHPLAN_CORE_MODEL_FUSION_BAGS_H_

#include "core/model/fusion/dataflow.h"

namespace meshplan {

// Appends nodes that give the outputs of `last`, if it is such a call.
bool AppendEqualBags(const Node& last, const Dataflow& flow, Graph& graph);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_FUSION_BAGS_H_

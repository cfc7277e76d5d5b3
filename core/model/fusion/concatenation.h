// Finds a tensor that is made blank and then filled slice by slice, and makes it a concatenation.
// The blank tensor would be a side value as large as an activation, and each write a copy of all.
//
//     keys = empty(...);  keys[..., :n] = a;  keys[..., n:] = b        cat([a, b], -1)

#ifndef MESHPLAN_CORE_MODEL_FUSION_CONCATENATION_H_
#define MESHPLAN_CORE_MODEL_FUSION_CONCATENATION_H_

#include "core/model/fusion/dataflow.h"

namespace meshplan {

// Appends a node that gives the output of `last`, if that writes the last of such slices.
bool AppendConcatenation(const Node& last, const Dataflow& flow, Graph& graph);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_FUSION_CONCATENATION_H_

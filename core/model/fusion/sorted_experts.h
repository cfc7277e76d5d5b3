// Finds experts that a model writes with its own grouped products, and makes them an `ExpertLayer`.
// As written they sort all tokens of the batch, which no rule could split.
//
//     order = experts.flatten().argsort()            `experts` are the indices of a `topk`.
//     ends = counts(experts).cumsum(0)
//     rows = x[order // choices]
//     inner = activation(grouped_mm(rows, first, ends), …)
//     rows = grouped_mm(inner, second, ends)
//     result.index_add(0, order // choices, rows)    Or the rows are unsorted, and then summed.
//
// The gates may scale the rows at any one of these steps. The products may run on padded rows.

#ifndef MESHPLAN_CORE_MODEL_FUSION_SORTED_EXPERTS_H_
#define MESHPLAN_CORE_MODEL_FUSION_SORTED_EXPERTS_H_

#include "core/model/fusion/dataflow.h"

namespace meshplan {

// Appends nodes that give the output of `last`, if such experts end there.
bool AppendSortedExperts(const Node& last, const Dataflow& flow, Graph& graph);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_FUSION_SORTED_EXPERTS_H_

// Some models fill each expert's rows up to a multiple, since some kernels need that. A sorted row
// then has another place, which is further on by the filling of the experts before its own:
//
//     padded = (counts + 7) // 8 * 8
//     ends = padded.cumsum(0)
//     places = arange(choices) + ((ends - padded) - (counts.cumsum(0) - counts))[sorted_experts]
//
// The sums may be written in any order.

#ifndef MESHPLAN_CORE_MODEL_FUSION_PADDING_H_
#define MESHPLAN_CORE_MODEL_FUSION_PADDING_H_

#include "core/model/fusion/dataflow.h"
#include "core/model/fusion/routing.h"
#include "core/model/fusion/row_moves.h"

namespace meshplan {

// Whether each sorted row has a place of its own among those that `ends` gives to its expert.
bool ArePaddedPlaces(ValueId places, ValueId ends, const Routing& routing, const Dataflow& flow,
                     const RowMoves& moves);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_FUSION_PADDING_H_

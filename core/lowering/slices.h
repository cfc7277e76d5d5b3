// Hides the collectives of activations behind products. Nodes that take each token by itself can
// run on one slice of the tokens while another slice is exchanged. An MLP in two slices:
//
//     kernels                 MLP a       MLP b
//     collectives   gather a  gather b    scatter a   scatter b
//
// To the rules, the slices are one more mesh axis, whose devices take turns on one. So any op that
// can be split can be sliced.

#ifndef MESHPLAN_CORE_LOWERING_SLICES_H_
#define MESHPLAN_CORE_LOWERING_SLICES_H_

#include <map>
#include <span>
#include <vector>

#include "core/lowering/layout.h"

namespace meshplan {

// Consecutive nodes of a segment that run slice by slice.
struct SlicedRun {
  size_t size = 0;  // With those that need no slice, and so run once before the others.
  // For the others. Each has the one axis of the slices.
  std::map<NodeId, Strategy> strategies;
};

// The longest that begins with the first of these nodes and has both a collective and a product.
// It is empty if there is none.
SlicedRun FindSlicedRun(const Model& model, const Layout& layout, std::span<const NodeId> nodes);

// With the axis of the slices after the mesh's.
Placement WithSlices(Placement placement, const Placement& of_slices);
Strategy WithSlices(Strategy strategy, const Strategy& of_slices);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_LOWERING_SLICES_H_

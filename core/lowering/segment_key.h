// Most segments of a deep model are lowered to one of a few graphs. A key tells which, in a small
// part of the time that lowering takes.

#ifndef MESHPLAN_CORE_LOWERING_SEGMENT_KEY_H_
#define MESHPLAN_CORE_LOWERING_SEGMENT_KEY_H_

#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/graph/key.h"
#include "core/lowering/layout.h"

namespace meshplan {

// Segments with equal keys are lowered alike, and values at the same place have the same role.
struct SegmentKey {
  SegmentKey(const Model& model, const Layout& layout, std::span<const NodeId> nodes);

  Key key;
  std::vector<ValueId> values;  // In the order of their first use.
  absl::flat_hash_map<ValueId, int> places;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_LOWERING_SEGMENT_KEY_H_

// Most segments of a deep model are lowered to one of a few graphs. This finds a segment's equal
// before it is lowered, so that the time of lowering hardly grows with the layers.

#ifndef MESHPLAN_CORE_LOWERING_SEGMENT_CACHE_H_
#define MESHPLAN_CORE_LOWERING_SEGMENT_CACHE_H_

#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/lowering/segment_graph.h"

namespace meshplan {

// It refers to the model and the layout.
class SegmentCache {
 public:
  SegmentCache(const Model& model, const Layout& layout) : model_(model), layout_(layout) {}

  // What `LowerSegment` gives. Equal segments share one graph, which has the first one's names.
  SegmentGraph Lower(std::span<const NodeId> nodes);

 private:
  struct Entry {
    SegmentGraph lowered;
    std::vector<NodeId> nodes;
    absl::flat_hash_map<ValueId, int> places;  // Of its values, in the order of their first use.
  };

  const Model& model_;
  const Layout& layout_;
  absl::flat_hash_map<std::string, Entry> entries_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_LOWERING_SEGMENT_CACHE_H_

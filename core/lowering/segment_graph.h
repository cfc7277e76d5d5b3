// The graph of one segment of a program: its nodes as a device runs them, with the conversions
// between them.

#ifndef MESHPLAN_CORE_LOWERING_SEGMENT_GRAPH_H_
#define MESHPLAN_CORE_LOWERING_SEGMENT_GRAPH_H_

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/lowering/layout.h"
#include "core/lowering/prologue.h"

namespace meshplan {

struct SegmentGraph {
  struct Origin {
    NodeId node = 0;
    bool is_own = false;  // It does that node's work, and does not only move a value for it.
  };

  std::shared_ptr<const Graph> graph;
  // What its inputs are: searched values, with the parameters last, and then side values.
  std::vector<ValueId> inputs;
  std::vector<Demand> sides;
  std::vector<ValueId> outputs;
  std::vector<Origin> origins;  // By node of the graph.
};

// Lowers equal segments once. It refers to the model and the layout.
class SegmentCache {
 public:
  SegmentCache(const Model& model, const Layout& layout) : model_(model), layout_(layout) {}

  // `nodes` are consecutive searched nodes. Equal segments share the first one's graph.
  SegmentGraph Lower(std::span<const NodeId> nodes);

 private:
  struct Entry {
    SegmentGraph lowered;
    std::vector<NodeId> nodes;
    absl::flat_hash_map<ValueId, int> places;  // As in its key.
  };

  const Model& model_;
  const Layout& layout_;
  absl::flat_hash_map<std::string, Entry> entries_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_LOWERING_SEGMENT_GRAPH_H_

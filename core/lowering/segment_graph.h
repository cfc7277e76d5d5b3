// The graph of one segment of a program: its nodes as a device runs them, with the conversions
// between them.

#ifndef MESHPLAN_CORE_LOWERING_SEGMENT_GRAPH_H_
#define MESHPLAN_CORE_LOWERING_SEGMENT_GRAPH_H_

#include <memory>
#include <span>
#include <vector>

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

// `nodes` are consecutive searched nodes.
SegmentGraph LowerSegment(const Model& model, const Layout& layout, std::span<const NodeId> nodes);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_LOWERING_SEGMENT_GRAPH_H_

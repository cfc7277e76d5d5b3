// Cuts a graph into segments, which are the units in which the search chooses and in which a
// pipeline is divided.

#ifndef MESHPLAN_CORE_MODEL_PARTITION_H_
#define MESHPLAN_CORE_MODEL_PARTITION_H_

#include <optional>
#include <string_view>
#include <vector>

#include "core/graph/graph.h"
#include "core/runner/trace.h"

namespace meshplan {

// For each value, whether it is a parameter or is computed from one. Only these are searched. The
// others, such as masks and labels, are side values: any reader can have them in any placement.
std::vector<bool> SearchedValues(const Graph& graph);

// A graph as a chain. It is cut only where one searched value crosses, parameters apart, and only
// once a segment has read a weight matrix, so that norms and activations stay with their layer.
// A transformer layer becomes two segments, attention and MLP.
//
// A value that many layers read, such as an encoder's result, is *carried*, and so is a small one
// that a layer hands on with its result. It crosses beside the chain's own value, so that those
// layers are segments too.
struct Partition {
  struct Segment {
    std::vector<NodeId> nodes;
    std::optional<ValueId> input;  // The first segment has none.
    ValueId output = 0;
    std::vector<ValueId> parameters;  // In the order of their first use.
  };

  std::vector<bool> searched;          // By ValueId.
  std::vector<bool> tied;              // By ValueId: a parameter that several segments read.
  std::vector<bool> carried;           // By ValueId.
  std::vector<NodeId> side_nodes;      // Those that compute side values.
  std::vector<NodeId> searched_nodes;  // The others: those of all segments, in order.
  std::vector<Segment> segments;
  // The segments at which a pipeline's stage may begin, since nothing else is carried into them.
  std::vector<int> stage_starts = {0};

  // Of the segments from one of `stage_starts`, given by its index, to before the next.
  std::vector<ValueId> ParametersFrom(size_t start) const;
};

// The loss is searched and computed by a node. Any other output leaves from the segment that
// computes it.
Partition PartitionGraph(const Graph& graph, const Trace& trace);

// The numbered module that a path lies in, such as "layers.3". Empty if there is none.
std::string_view LayerIn(std::string_view path);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_PARTITION_H_

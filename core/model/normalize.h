// The pass that brings a graph into the one form that the search and lowering take.

#ifndef MESHPLAN_CORE_MODEL_NORMALIZE_H_
#define MESHPLAN_CORE_MODEL_NORMALIZE_H_

#include <vector>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/runner/trace.h"

namespace meshplan {

struct Fusions {
  bool losses = true, norms = false;
  bool attention = false;  // Its masks are laid out as CUDA's fused kernels need them.
};

// Rewrites a graph into one with the same loss and gradients that the search and lowering can take:
//
// - Arguments are bound to their names, the other outputs than the loss are named copies, and
//   only parameters get gradients.
// - A mean over valid labels is a sum over their count, which is a side value.
// - Routed experts, equal bags of embeddings, a tensor that is filled slice by slice, and the
//   patterns of `fusions` are single nodes.
// - No op reads a tensor only for its dtype or shape, where another overload can state these.
// - Equal side values are one, and nodes that nothing needs are gone, along with their values.
// - Products of one value with several weights are adjacent, so that a region can end after them.
//
// The graph has been through `RemoveWrites`. The error names the node or output that stands in the
// way.
absl::StatusOr<Graph> Normalize(Graph graph, const Trace& trace, const Fusions& fusions);

// Keeps the required nodes, those with an effect, and what they and the outputs need. It
// numbers the values anew.
Graph Pruned(Graph graph, std::vector<bool> required = {});

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_NORMALIZE_H_

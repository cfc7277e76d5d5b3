// The pass that removes writes in place, and the facts about those that stay. Sharding and
// recomputation copy and repeat values, which is right only if nothing changes them.

#ifndef MESHPLAN_CORE_MODEL_WRITES_H_
#define MESHPLAN_CORE_MODEL_WRITES_H_

#include <optional>

#include "absl/status/status.h"
#include "core/graph/graph.h"
#include "core/runner/trace.h"

namespace meshplan {

// Rewrites writes in place into intermediate tensors as new tensors, through views too:
//
//     row = select(x, 0, 1)                row = select(x, 0, 1)
//     relu_(row)                becomes    x' = select_scatter(x, relu(row), 0, 1)
//     sum(x)                               sum(x')
//
// A write that autograd does not see, as under `no_grad`, passes the gradient on to the old value.
//
// An input keeps its writes if they all come before training reads it, since the prologue can run
// those. Otherwise they are removed too, and the last value of a parameter, buffer or constant
// becomes an output that is its update. So state advances once a step, however often a node runs.
//
// A storage keeps all its writes if one has no such form. Returns nothing if no node changes.
std::optional<Graph> RemoveWrites(const Graph& graph, const Trace& trace);

// The same for a graph whose inputs nobody else reads, so that it has no updates.
Graph WithoutWrites(const Graph& graph, const Trace& trace);

// By NodeId, whether it draws no random numbers and touches no storage that is ever changed. Only
// such a node may run in parts, more than once, or in another place.
std::vector<bool> PureNodes(const Graph& graph, const Trace& trace);

// Only side values may still be written, and only before a searched node reads them: the prologue
// runs in order. Converting or recomputing a searched value would lose or repeat a write. The
// graph's arguments are bound.
absl::Status CheckWrites(const Graph& graph, const Trace& trace);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_WRITES_H_

// What single nodes and conversions cost on a mesh. Each is run on the fake device with one
// device's shapes. Times are for one micro-batch.

#ifndef MESHPLAN_CORE_PLANNER_COST_NODE_COSTS_H_
#define MESHPLAN_CORE_PLANNER_COST_NODE_COSTS_H_

#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/types/span.h"
#include "core/cluster/timing.h"
#include "core/model/model.h"
#include "core/planner/cost/host_time.h"
#include "core/runner/runner.h"
#include "core/solver/primitives/elimination.h"

namespace meshplan {

using SharedTable = std::shared_ptr<const Table>;

// What one device spends on a node under a strategy.
struct NodeCost {
  double forward_seconds = 0, backward_seconds = 0;
  HostWork forward_host, backward_host;
  // Of the matmul and attention kernels in forward: their time, and the size of their results.
  double keepable_seconds = 0, keepable_bytes = 0;
  double internal_bytes = 0;   // Saved for backward, besides the values of the model's node.
  double temporary_bytes = 0;  // Needed at once in forward or backward, parameters apart.
};

// What one device spends to convert a value, for each pair of placements.
struct ConversionCosts {
  SharedTable forward_seconds, backward_seconds;
  SharedTable forward_collectives, backward_collectives;  // How many the host queues.
  SharedTable copy_bytes;       // The size of the result if it is a new tensor, and otherwise 0.
  SharedTable temporary_bytes;  // The most that one step needs at once.
};

// Finds the costs of a model's nodes and conversions on one mesh, each distinct one once. It refers
// to its arguments.
class NodeCostCache {
 public:
  NodeCostCache(const Model& model, const Timing& timing, Runner& runner)
      : model_(model), timing_(timing), runner_(runner) {}

  // Runs the node with its local shapes. Returns nothing if it does not take them.
  std::optional<NodeCost> OfNode(NodeId id, const Strategy& strategy);

  const ConversionCosts& OfConversions(ValueId value, absl::Span<const Placement> from,
                                       absl::Span<const Placement> to);

 private:
  NodeCost Summarize(NodeId id, const Graph& graph, const Trace& trace) const;
  // Of one collective with its copy, given the bytes of its input and its output.
  double StepSeconds(CollectiveKind kind, int axis, int64_t in, int64_t out);

  const Model& model_;
  const Timing& timing_;
  Runner& runner_;
  absl::flat_hash_map<std::string, std::optional<NodeCost>> nodes_;
  absl::node_hash_map<std::string, ConversionCosts> conversions_;
  absl::flat_hash_map<std::tuple<CollectiveKind, int, int64_t, int64_t>, double> steps_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_COST_NODE_COSTS_H_

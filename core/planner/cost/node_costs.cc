#include "core/planner/cost/node_costs.h"

#include <algorithm>
#include <ranges>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "core/graph/key.h"
#include "core/graph/resize.h"
#include "core/lowering/local_graph.h"
#include "core/sharding/conversion.h"

namespace meshplan {

std::optional<NodeCost> NodeCostCache::OfNode(NodeId id, const Strategy& strategy) {
  const NodeTrace& global = model_.trace.nodes[id];
  if (global.forward.kernels.empty() && global.backward.kernels.empty() && global.saved.empty()) {
    return NodeCost();  // A view.
  }
  Key key;
  for (ValueId operand : model_.graph.nodes[id].Operands())
    key.Add(model_.input(operand) != nullptr);
  Graph graph = LocalGraph::OfNode(model_, id, strategy, timing_.mesh());
  for (Node& node : graph.nodes) node.seed_axes.reset();
  if (model_.symbols) DropSymbols(graph);

  const auto [found, is_new] = nodes_.try_emplace(key.Add(graph).bytes());
  if (is_new) {
    const absl::StatusOr<Trace>& trace = runner_.TraceOnce(graph);
    if (trace.ok()) found->second = Summarize(id, graph, *trace);
  }
  return found->second;
}

// `graph` is the node with local shapes, or the several nodes that it is lowered to.
NodeCost NodeCostCache::Summarize(NodeId id, const Graph& graph, const Trace& trace) const {
  // The search charges for the operands and outputs that the model's node saves.
  absl::flat_hash_set<StorageId> counted;
  const std::vector<ValueId> operands = model_.graph.nodes[id].Operands();
  const auto note = [&](ValueId global, ValueId local) {
    if (model_.input(global) ||
        std::ranges::count(model_.trace.nodes[id].saved, model_.storage(global)) > 0) {
      counted.insert(trace.values[local].storage);
    }
  };
  int64_t parameter_gradient_bytes = 0;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Input& input = graph.inputs[i];
    note(operands[i], input.value);
    if (model_.input(operands[i]) && input.requires_grad)
      parameter_gradient_bytes += input.type.bytes();
  }
  for (size_t i = 0; i < graph.outputs.size(); ++i)
    note(model_.graph.nodes[id].outputs[i], graph.outputs[i]);

  Work forward, backward;  // A collective of one node may run beside the next ones.
  for (const NodeTrace& node : trace.nodes) forward.Append(node.forward);
  for (const NodeTrace& node : std::views::reverse(trace.nodes)) backward.Append(node.backward);
  NodeCost cost;
  cost.forward_seconds = timing_.Seconds(forward);
  cost.backward_seconds = timing_.Seconds(backward);
  cost.forward_host = HostWorkOf(forward);
  cost.backward_host = HostWorkOf(backward);
  for (NodeId local = 0; local < graph.nodes.size(); ++local) {
    const NodeTrace& node = trace.nodes[local];
    for (const Kernel& kernel : node.forward.kernels) {
      if (!kernel.is_costly() || graph.nodes[local].body) continue;
      cost.keepable_seconds += timing_.Seconds(kernel);
      cost.keepable_bytes += kernel.kind == Kernel::kMatmul
                                 ? kernel.outputs * std::max<int64_t>(kernel.dtype.bytes(), 2)
                                 : trace.values[graph.outputs.front()].type.bytes();
    }
    for (StorageId storage : node.saved) {
      if (counted.insert(storage).second) cost.internal_bytes += trace.storage_bytes[storage];
    }
    int64_t forward_bytes =
        node.measurement != nullptr ? node.measurement->forward.workspace_bytes : 0;
    for (ValueId output : graph.nodes[local].outputs)
      forward_bytes += trace.values[output].type.bytes();
    cost.temporary_bytes = std::max<double>(
        cost.temporary_bytes, std::max(forward_bytes + node.passing_bytes,
                                       node.backward_bytes - parameter_gradient_bytes));
  }
  // What is saved in place of an operand is charged as that, since its other readers may share it.
  for (size_t i = 0; i < operands.size(); ++i) {
    const StorageId storage = trace.values[graph.inputs[i].value].storage;
    const auto saves = [&](const NodeTrace& x) { return absl::c_linear_search(x.saved, storage); };
    if (model_.input(operands[i]) || !counted.contains(storage) ||
        absl::c_any_of(trace.nodes, saves))
      continue;
    cost.internal_bytes = std::max<double>(cost.internal_bytes - trace.storage_bytes[storage], 0);
  }
  return cost;
}

double NodeCostCache::StepSeconds(CollectiveKind kind, int axis, int64_t in, int64_t out) {
  if (kind == CollectiveKind::kIdentity) return 0;
  const auto [found, is_new] = steps_.try_emplace({kind, axis, in, out});
  if (!is_new) return found->second;
  return found->second = timing_.Seconds(kind, {axis}, std::max(in, out)) +
                         timing_.Seconds(Kernel{.bytes = in + out});
}

const ConversionCosts& NodeCostCache::OfConversions(ValueId value, absl::Span<const Placement> from,
                                                    absl::Span<const Placement> to) {
  const int64_t bytes = model_.type(value).bytes();
  const bool has_gradient = model_.requires_grad(value);
  const auto [found, is_new] =
      conversions_.try_emplace(Key().Add(bytes).Add(has_gradient).Add(from).Add(to).bytes());
  if (!is_new) return found->second;

  Table forward(from.size() * to.size()), backward = forward, copy = forward, temporary = forward;
  Table forward_count = forward, backward_count = forward;
  size_t entry = 0;
  for (const Placement& source : from) {
    for (const Placement& target : to) {
      for (const ConversionStep& step : Conversion(source, target, timing_.mesh(), has_gradient)) {
        const int64_t in = bytes / step.input_parts, out = bytes / step.output_parts;
        forward[entry] +=
            StepSeconds(step.collective.forward, step.collective.axes.front(), in, out);
        backward[entry] +=
            StepSeconds(step.collective.backward, step.collective.axes.front(), in, out);
        forward_count[entry] += step.collective.forward != CollectiveKind::kIdentity;
        backward_count[entry] += step.collective.backward != CollectiveKind::kIdentity;
        if (step.collective.forward != CollectiveKind::kIdentity) copy[entry] = out;
        if (forward[entry] + backward[entry] > 0)
          temporary[entry] = std::max<float>(temporary[entry], in + out);
      }
      ++entry;
    }
  }
  const auto share = [](Table& table) { return std::make_shared<const Table>(std::move(table)); };
  return found->second = {share(forward),        share(backward), share(forward_count),
                          share(backward_count), share(copy),     share(temporary)};
}

}  // namespace meshplan

#include "core/planner/profiler.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/graph/key.h"
#include "core/sharding/conversion.h"
#include "core/sharding/local_graph.h"

namespace meshplan {

std::optional<NodeCost> Profiler::OfNode(NodeId id, const Strategy& strategy) {
  const NodeTrace& global = model_.trace.nodes[id];
  if (global.forward.kernels.empty() && global.backward.kernels.empty() && global.saved.empty()) {
    return NodeCost();  // A view.
  }
  LocalGraph local(model_, timing_.mesh());
  std::vector<ValueId> operands = model_.graph.nodes[id].Operands();
  Key key;
  for (size_t i = 0; i < operands.size(); ++i) {
    key.Add(model_.input(operands[i]) != nullptr);
    operands[i] = local.AddInput(operands[i], strategy.operands[i]);
  }
  Graph& graph = local.graph();
  graph.outputs = local.AddNode(id, strategy, operands);
  graph.nodes.front().seed_axes.reset();

  const auto [found, is_new] = nodes_.try_emplace(key.Add(graph).bytes());
  if (is_new) {
    const absl::StatusOr<Trace> trace = runner_.TraceGraph(graph);
    if (trace.ok()) found->second = Summarize(id, graph, *trace);
  }
  return found->second;
}

NodeCost Profiler::Summarize(NodeId id, const Graph& graph, const Trace& trace) const {
  NodeCost cost;
  for (const NodeTrace& node : trace.nodes) {
    cost.forward_seconds += timing_.KernelSeconds(node.forward);
    cost.backward_seconds += timing_.KernelSeconds(node.backward);
  }
  const NodeTrace& node = trace.nodes.front();
  for (const Kernel& kernel : node.forward.kernels) {
    if (kernel.kind == Kernel::kOther) continue;
    cost.keepable_seconds += timing_.Seconds(kernel);
    cost.keepable_bytes += kernel.kind == Kernel::kMatmul
                               ? kernel.outputs * kernel.dtype.bytes()
                               : trace.values[graph.outputs.front()].type.bytes();
  }
  cost.internal_bytes = node.internal_bytes;
  int64_t forward_bytes = 0, backward_bytes = node.backward_bytes;
  for (ValueId output : graph.outputs) forward_bytes += trace.values[output].type.bytes();
  if (node.measurement != nullptr) forward_bytes += node.measurement->forward.workspace_bytes;
  const std::vector<ValueId> operands = model_.graph.nodes[id].Operands();
  for (size_t i = 0; i < operands.size(); ++i) {
    const Input& input = graph.inputs[i];
    if (model_.input(operands[i]) && input.requires_grad) backward_bytes -= input.type.bytes();
  }
  cost.temporary_bytes = std::max(forward_bytes, backward_bytes);
  return cost;
}

const ConversionCosts& Profiler::OfConversions(ValueId value, absl::Span<const Placement> from,
                                               absl::Span<const Placement> to) {
  const int64_t bytes = model_.type(value).bytes();
  const bool has_gradient = model_.requires_grad(value);
  const auto [found, is_new] =
      conversions_.try_emplace(Key().Add(bytes).Add(has_gradient).Add(from).Add(to).bytes());
  if (!is_new) return found->second;

  Table forward(from.size() * to.size()), backward = forward, copy = forward, temporary = forward;
  size_t entry = 0;
  for (const Placement& source : from) {
    for (const Placement& target : to) {
      for (const ConversionStep& step : Conversion(source, target, timing_.mesh(), has_gradient)) {
        const int64_t in = bytes / step.input_parts, out = bytes / step.output_parts;
        const auto seconds = [&](CollectiveKind kind) {
          if (kind == CollectiveKind::kIdentity) return 0.0;
          return timing_.Seconds(kind, {step.collective.axis}, std::max(in, out)) +
                 timing_.Seconds(Kernel{.bytes = in + out});
        };
        forward[entry] += seconds(step.collective.forward);
        backward[entry] += seconds(step.collective.backward);
        if (step.collective.forward != CollectiveKind::kIdentity) copy[entry] = out;
        if (forward[entry] + backward[entry] > 0)
          temporary[entry] = std::max<float>(temporary[entry], in + out);
      }
      ++entry;
    }
  }
  const auto share = [](Table& table) { return std::make_shared<const Table>(std::move(table)); };
  return found->second = {share(forward), share(backward), share(copy), share(temporary)};
}

}  // namespace meshplan

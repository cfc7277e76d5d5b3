#include "core/sharding/local_graph.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "core/sharding/conversion.h"

namespace meshplan {
namespace {

// Each device does an equal share of the work, and saves an equal share.
void Localize(OpRule& rule, const Strategy& strategy, const Mesh& mesh) {
  const int64_t parts = GroupSize(mesh, strategy.split_axes);
  if (parts == 1) return;
  for (size_t i = 0; i < rule.outputs.size(); ++i) {
    rule.outputs[i] = LocalType(rule.outputs[i], strategy.outputs[i], mesh);
  }
  for (int64_t* amount : {&rule.saved_bytes, &rule.fwd_flop, &rule.bwd_flop}) *amount /= parts;
}

}  // namespace

std::string Namer::Unique(std::string_view wanted) {
  std::string name(wanted);
  for (size_t n = taken_.size(); !taken_.insert(name).second; ++n) {
    name = absl::StrCat(wanted, "#", n);
  }
  return name;
}

ValueId LocalGraph::AddInput(ValueId global, const Placement& placement) {
  const ValueId local = graph_.AddValue(namer_.Unique(model_.graph.value_names[global]));
  graph_.inputs.push_back({.value = local,
                           .type = LocalType(model_.type(global), placement, mesh_),
                           .requires_grad = model_.requires_grad(global)});
  return local;
}

// Appends a node with one output, which is named as the node is.
ValueId LocalGraph::Append(Node node, std::string_view name) {
  node.name = namer_.Unique(name);
  node.outputs = {graph_.AddValue(node.name)};
  return graph_.nodes.emplace_back(std::move(node)).outputs.front();
}

std::vector<ValueId> LocalGraph::AddNode(NodeId id, const Strategy& strategy,
                                         absl::Span<const ValueId> operands) {
  const Rule& rule = model_.rules[id];
  Node node = model_.graph.nodes[id];
  node.MapOperands([next = operands.begin()](ValueId) mutable { return *next++; });
  if (rule.localize) {
    rule.localize(node, LocalType(model_.type(node.outputs[0]), strategy.outputs[0], mesh_).shape);
  }
  if (node.is_custom()) Localize(*node.rule, strategy, mesh_);
  if (model_.trace.nodes[id].is_random) node.seed_axes = strategy.split_axes;
  node.name = namer_.Unique(node.name);
  for (ValueId& output : node.outputs) {
    output = graph_.AddValue(
        node.outputs.size() == 1 ? node.name : namer_.Unique(model_.graph.value_names[output]));
  }
  std::vector<ValueId> outputs = graph_.nodes.emplace_back(std::move(node)).outputs;

  // Parts are equal, so the mean of all is the sum of the parts' means over their number.
  const int64_t parts =
      rule.averages ? GroupSize(mesh_, AxesOf(strategy.outputs[0], AxisPlacement::kPartial)) : 1;
  if (parts > 1) {
    const Node& mean = graph_.nodes.back();
    outputs[0] = Append({.op = "aten.div",
                         .overload = "Scalar",
                         .args = {{Argument::Value{outputs[0]}, "self"}, {parts, "other"}},
                         .module_path = mean.module_path,
                         .no_grad = mean.no_grad},
                        absl::StrCat(mean.name, ".share"));
  }
  return outputs;
}

ValueId LocalGraph::Convert(ValueId local, ValueId global, const Placement& from,
                            const Placement& to) {
  for (const ConversionStep& step : Conversion(from, to, mesh_, model_.requires_grad(global))) {
    local = Append({.op = std::string(kCollectiveOp),
                    .args = {{Argument::Value{local}, "self"}},
                    .collective = step.collective},
                   absl::StrCat(model_.graph.value_names[global], ".axis", step.collective.axis));
  }
  return local;
}

}  // namespace meshplan

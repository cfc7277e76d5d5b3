#include "core/sharding/local_graph.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "core/sharding/backward.h"
#include "core/sharding/emitter.h"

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

Graph LocalGraph::OfNode(const Model& model, NodeId id, const Strategy& strategy,
                         const Mesh& mesh) {
  LocalGraph local(model, mesh);
  std::vector<ValueId> operands = model.graph.nodes[id].Operands();
  for (size_t i = 0; i < operands.size(); ++i) {
    operands[i] = local.AddInput(operands[i], strategy.operands[i]);
  }
  local.graph_.outputs = local.AddNode(id, strategy, operands);
  return std::move(local.graph_);
}

ValueId LocalGraph::AddInput(ValueId global, const Placement& placement) {
  const ValueId local = graph_.AddValue(namer_.Unique(model_.graph.value_names[global]));
  graph_.inputs.push_back({.value = local,
                           .type = LocalType(model_.type(global), placement, mesh_),
                           .requires_grad = model_.requires_grad(global)});
  return local;
}

void LocalGraph::NameFrom(size_t first) {
  for (Node& node : absl::MakeSpan(graph_.nodes).subspan(first)) {
    node.name = namer_.Unique(node.name);
    for (ValueId output : node.outputs) {
      std::string& name = graph_.value_names[output];
      name = node.outputs.size() == 1 ? node.name : namer_.Unique(name);
    }
  }
}

std::vector<ValueId> LocalGraph::AddNode(NodeId id, const Strategy& strategy,
                                         absl::Span<const ValueId> operands) {
  const Rule& rule = model_.rules[id];
  const size_t first = graph_.nodes.size();
  Node node = model_.graph.nodes[id];
  Emitter emitter(graph_, node);
  const auto local_shape = [&](ValueId value, const Placement& placement) {
    return LocalType(model_.type(value), placement, mesh_).shape;
  };
  Call call{node};
  node.MapOperands([&](ValueId global) {
    const size_t i = call.operands.size();
    call.operands.push_back(local_shape(global, strategy.operands[i]));
    return operands[i];
  });
  for (ValueId output : node.outputs) {
    call.outputs.push_back(local_shape(output, strategy.outputs[call.outputs.size()]));
  }

  std::vector<ValueId> outputs;
  if (!strategy.lowered_axes.empty()) {
    call.dtype = model_.type(node.outputs.front()).dtype;
    outputs = {rule.lower(call, {mesh_, strategy.lowered_axes}, emitter).id};
  } else {
    if (rule.localize) rule.localize(node, call.outputs.front());
    if (node.is_custom()) Localize(*node.rule, strategy, mesh_);
    if (node.backward) {
      node.backward =
          std::make_shared<const Graph>(LowerBackward(*model_.backwards.at(id), strategy, mesh_));
    }
    for (ValueId& output : node.outputs) output = graph_.AddValue(model_.graph.value_names[output]);
    outputs = graph_.nodes.emplace_back(std::move(node)).outputs;
  }
  if (model_.trace.nodes[id].is_random) emitter.last().seed_axes = strategy.split_axes;

  // Parts are equal, so the mean of all is the sum of the parts' means over their number.
  const int64_t parts =
      rule.averages ? GroupSize(mesh_, AxesOf(strategy.outputs[0], AxisPlacement::kPartial)) : 1;
  if (parts > 1) outputs[0] = emitter.Op("div.Scalar", {Value{outputs[0]}, parts}).id;
  NameFrom(first);
  return outputs;
}

ValueId LocalGraph::Apply(std::string_view op, const std::vector<Arg>& args, const Node& origin) {
  const ValueId result = Emitter(graph_, origin).Op(op, args).id;
  NameFrom(graph_.nodes.size() - 1);
  return result;
}

ValueId LocalGraph::Convert(ValueId local, ValueId global, const Placement& from,
                            const Placement& to) {
  if (from == to) return local;
  const size_t first = graph_.nodes.size();
  Emitter emitter(graph_, {.name = model_.graph.value_names[global]});
  local = emitter.Convert({local}, from, to, mesh_, model_.requires_grad(global)).id;
  NameFrom(first);
  return local;
}

}  // namespace meshplan

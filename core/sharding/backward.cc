#include "core/sharding/backward.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "core/graph/status.h"
#include "core/sharding/local_graph.h"
#include "core/sharding/normalize.h"
#include "core/sharding/rules/rules.h"
#include "core/sharding/writes.h"

namespace meshplan {
namespace {

// With kBroadcast, which speaks of a value and its gradient, replaced with what holds for one.
Placement WithBroadcastAs(AxisPlacement::Kind kind, Placement placement) {
  for (int axis : AxesOf(placement, AxisPlacement::kBroadcast)) placement[axis].kind = kind;
  return placement;
}

Placement OfValue(const Placement& placement) {
  return WithBroadcastAs(AxisPlacement::kReplicate, placement);
}

Placement OfGradient(const Placement& placement) {
  return WithBroadcastAs(AxisPlacement::kPartial, placement);
}

class BackwardLowering {
 public:
  BackwardLowering(const Model& model, const Mesh& mesh)
      : model_(model), mesh_(mesh), local_(model, mesh), held_(model.graph.value_names.size()) {}

  Graph Run(const Strategy& outer) && {
    const Graph& graph = model_.graph;
    const size_t values = outer.outputs.size(), sources = graph.outputs.size();
    for (size_t i = 0; i < graph.inputs.size(); ++i) {
      const Placement placement =
          i < values ? OfGradient(outer.outputs[i]) : OfValue(outer.operands[i + sources]);
      const ValueId input = graph.inputs[i].value;
      held_[input] = {local_.AddInput(input, placement), placement};
    }
    for (NodeId id = 0; id < graph.nodes.size(); ++id) AddNode(id);
    for (size_t i = 0; i < sources; ++i) {
      const ValueId gradient = Read(graph.outputs[i], OfGradient(outer.operands[values + i]));
      local_.graph().outputs.push_back(gradient);
    }
    return std::move(local_.graph());
  }

 private:
  struct Held {
    ValueId local = 0;
    Placement placement;
  };

  void AddNode(NodeId id) {
    const Node& node = model_.graph.nodes[id];
    std::vector<ValueId> operands = node.Operands();
    std::vector<Placement> placements;
    placements.reserve(operands.size());
    for (ValueId operand : operands) placements.push_back(held_[operand].placement);
    Strategy strategy = StrategyFollowing(model_.rules[id], placements, mesh_);
    for (int axis = 0; axis < mesh_.size(); ++axis) PassTerms(node, placements, axis, strategy);
    for (size_t i = 0; i < operands.size(); ++i) {
      operands[i] = Read(operands[i], OfValue(strategy.operands[i]));
    }
    const std::vector<ValueId> outputs = local_.AddNode(id, strategy, operands);
    for (size_t i = 0; i < outputs.size(); ++i) {
      held_[node.outputs[i]] = {outputs[i], strategy.outputs[i]};
    }
  }

  // A linear op of partial sums gives one, so a weight's gradient is reduced only by its group.
  static void PassTerms(const Node& node, const std::vector<Placement>& placements, int axis,
                        Strategy& strategy) {
    std::vector<bool> is_term;
    is_term.reserve(placements.size());
    for (const Placement& each : placements) {
      is_term.push_back(each[axis].kind == AxisPlacement::kPartial);
    }
    const Linearity linearity = LinearityIn(node, is_term);
    if (linearity != Linearity::kLinear || absl::c_linear_search(strategy.split_axes, axis)) return;
    for (size_t i = 0; i < placements.size(); ++i) {
      if (is_term[i]) strategy.operands[i][axis] = {AxisPlacement::kPartial};
    }
    for (Placement& output : strategy.outputs) output[axis] = {AxisPlacement::kPartial};
  }

  // What is whole becomes a sum of equal terms, for which a device need not know which one it is.
  ValueId Read(ValueId value, const Placement& wanted) {
    const auto& [source, from] = held_[value];
    Placement to = wanted;
    int64_t terms = 1;
    for (int axis : AxesOf(wanted, AxisPlacement::kPartial)) {
      if (from[axis].kind != AxisPlacement::kReplicate) continue;
      if (!model_.type(value).dtype.is_differentiable()) continue;
      to[axis] = {};
      terms *= mesh_[axis];
    }
    const ValueId converted = local_.Convert(source, value, from, to);
    if (terms == 1) return converted;
    return local_.Apply("div.Scalar", {Value{converted}, terms},
                        {.name = model_.graph.value_names[value]});
  }

  const Model& model_;
  const Mesh& mesh_;
  LocalGraph local_;
  std::vector<Held> held_;  // By ValueId.
};

}  // namespace

Graph TypedBackward(const Node& node, const Trace& trace) {
  Graph backward = *node.backward;
  const std::vector<ValueId> operands = node.Operands();
  for (size_t i = 0; i < backward.inputs.size(); ++i) {
    const bool is_gradient = i < node.outputs.size();
    const ValueId like = operands[is_gradient ? i : i + backward.outputs.size()];
    backward.inputs[i] = {.value = backward.inputs[i].value, .type = trace.values[like].type};
    if (is_gradient) backward.inputs[i].type.strides.clear();
  }
  return backward;
}

absl::StatusOr<Model> BackwardModel(const Node& node, const Trace& trace, Runner& runner) {
  Graph graph = TypedBackward(node, trace);
  ASSIGN_OR_RETURN(const Trace own, runner.TraceGraph(graph));
  ASSIGN_OR_RETURN(Model model, ModelOf(Pruned(WithoutWrites(graph, own)), runner));
  for (NodeId id = 0; id < model.graph.nodes.size(); ++id) {
    if (model.trace.nodes[id].written.empty()) continue;
    return Invalid(Mention(model.graph.nodes[id]), " writes in place; write it out of place");
  }
  return model;
}

Rule BackwardRule(const Call& call) {
  const Shape largest = std::ranges::max(call.operands, {}, &Shape::size);
  std::vector<Labels> labels;
  for (const auto* shapes : {&call.operands, &call.outputs}) {
    for (const Shape& shape : *shapes) {
      Labels& tensor = labels.emplace_back(shape.size(), kWhole);
      for (int dim = 0; dim < std::min(shape.size(), largest.size()); ++dim) {
        if (shape[dim] != largest[dim] && shape[dim] != 1) break;
        tensor[dim] = dim;
      }
    }
  }
  Rule rule = *LabeledRule(call, labels);
  std::copy_n(rule.operands.begin(), rule.outputs.size(), rule.outputs.begin());
  rule.returns_operands = true;
  return rule;
}

Graph LowerBackward(const Model& backward, const Strategy& strategy, const Mesh& mesh) {
  return BackwardLowering(backward, mesh).Run(strategy);
}

}  // namespace meshplan

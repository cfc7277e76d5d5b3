#include "core/lowering/local_graph.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "core/sharding/conversion.h"
#include "core/sharding/emitter.h"
#include "core/sharding/rules/rules.h"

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

// Makes what one device runs in backward for a node with a backward graph.
//
// Such a node may take its operands in any placements. Each op of its backward graph then follows
// its own operands, with collectives wherever its rule needs them, so the result is right whatever
// the code does. A hook that scales a gradient to norm 1, with the rows split over two devices:
//
//     g = the device's rows            g = the device's rows
//     n = norm(g)           becomes    n = norm(all_gather(g))
//     g / n                            g / n
class BackwardLowering {
 public:
  BackwardLowering(const Model& model, const Mesh& mesh, bool states_shapes)
      : model_(model),
        mesh_(mesh),
        local_(model, mesh, states_shapes),
        held_(model.graph.value_names.size()) {}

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
  Emitter emitter(graph_, node, &derived_);
  const auto local_shape = [&](ValueId value, const Placement& placement) {
    return LocalType(model_.type(value), placement, mesh_).dimensions();
  };
  Call call{node};
  const bool is_lowered = strategy.is_lowered() || (rule.first_of_experts && !is_model_);
  node.MapOperands([&, i = 0](ValueId global) mutable {
    if (is_lowered) {
      call.operand_dtypes.push_back(model_.type(global).dtype);
      call.operands.push_back(local_shape(global, strategy.operands[i]));
      call.is_trained.push_back(model_.requires_grad(global) && !node.no_grad);
    }
    return operands[i++];
  });
  if (rule.localize || is_lowered) {
    call.outputs.push_back(local_shape(node.outputs.front(), strategy.outputs.front()));
  }
  node.shapes.clear();
  for (size_t i = 0; states_shapes_ && i < node.outputs.size(); ++i) {
    node.shapes.push_back(local_shape(node.outputs[i], strategy.outputs[i]));
  }

  std::vector<ValueId> outputs;
  if (is_lowered) {
    call.dtype = model_.type(node.outputs.front()).dtype;
    call.implementation = strategy.implementation.value_or(Implementation());
    outputs.resize(node.outputs.size());
    const Emit emit = strategy.implementation ? call.implementation.emit : rule.lower;
    absl::c_iota(outputs, emit(call, {mesh_, strategy.lowered_axes}, emitter).id);
  } else {
    if (rule.localize) rule.localize(node, call.outputs.front());
    for (size_t i = 0; node.is_custom() && i < node.outputs.size(); ++i) {
      node.rule->outputs[i].sizes = model_.type(node.outputs[i]).sizes;  // With digits in order.
    }
    if (node.is_custom()) Localize(*node.rule, strategy, mesh_);
    if (node.backward) {
      node.backward = std::make_shared<const Graph>(
          BackwardLowering(*model_.backwards.at(id), mesh_, states_shapes_).Run(strategy));
    }
    for (ValueId& output : node.outputs) output = graph_.AddValue(model_.graph.value_names[output]);
    outputs = graph_.nodes.emplace_back(std::move(node)).outputs;
  }
  if (model_.trace.nodes[id].is_random) emitter.last().seed_axes = strategy.split_axes;

  // The mean of all is the sum of the parts' means, each times its share of the terms.
  const Axes summed = rule.averages ? AxesOf(strategy.outputs[0], AxisPlacement::kPartial) : Axes();
  if (!summed.empty()) {
    const auto [own, all] = ShareOfMean(id, strategy, summed);
    const Value mean = {outputs[0]};
    outputs[0] = all.varies() ? emitter.Op("meshplan::weighted", {mean, own, all}).id
                              : emitter.Op("div.Scalar", {mean, GroupSize(mesh_, summed)}).id;
  }
  NameFrom(first);
  return outputs;
}

std::pair<Size, Size> LocalGraph::ShareOfMean(NodeId id, const Strategy& strategy,
                                              Axes axes) const {
  Size own, all;
  const std::vector<ValueId> operands = model_.graph.nodes[id].Operands();
  for (size_t i = 0; i < operands.size(); ++i) {
    Placement placement(mesh_.size());
    absl::erase_if(axes, [&](int axis) {
      if (strategy.operands[i][axis].kind != AxisPlacement::kShard) return false;
      placement[axis] = strategy.operands[i][axis];
      return true;
    });
    const Size global = Elements(model_.type(operands[i]).dimensions());
    const Size local = Elements(LocalType(model_.type(operands[i]), placement, mesh_).dimensions());
    if (global.bound() == 0) continue;
    const Size common = Gcd(local, global);
    own = own * (local / common);
    all = all * (global / common);
  }
  return {own, all};
}

ValueId LocalGraph::Apply(std::string_view op, const std::vector<Arg>& args, const Node& origin) {
  const ValueId result = Emitter(graph_, origin).Op(op, args).id;
  NameFrom(graph_.nodes.size() - 1);
  return result;
}

ValueId LocalGraph::EmitFor(ValueId global, absl::FunctionRef<Value(Emitter&)> emit) {
  const size_t first = graph_.nodes.size();
  Emitter emitter(graph_, {.name = model_.graph.value_names[global]}, &derived_);
  const Value result = emit(emitter);
  NameFrom(first);
  return result.id;
}

ValueId LocalGraph::Convert(ValueId local, ValueId global, const Placement& from,
                            const Placement& to) {
  if (from == to) return local;
  return EmitFor(global, [&](Emitter& e) {
    return e.Convert({local}, from, to, mesh_, model_.requires_grad(global), model_.type(global));
  });
}

ValueId LocalGraph::ConvertForFp8(ValueId local, ValueId global, const Placement& from,
                                  const Placement& to, bool trains) {
  const auto steps = Conversion(from, to, mesh_, model_.requires_grad(global));
  const TensorType own = LocalType(model_.type(global), from, mesh_);
  if (steps.size() != 1 || !GathersInFp8(own, steps.front().collective))
    return Convert(local, global, from, to);
  return EmitFor(global, [&](Emitter& e) {
    return GatheredInFp8({local}, own, steps.front().collective, trains, e);
  });
}

ValueId LocalGraph::FromFp8(ValueId local, ValueId global, bool widens) {
  return EmitFor(global, [&](Emitter& e) {
    if (widens) return WidenedFp8Weight({local}, model_.type(global).dtype, e);
    ShareFp8Weight({local}, e);
    return Value{local};
  });
}

ValueId LocalGraph::FromHost(ValueId local, ValueId global) {
  return EmitFor(global, [&](Emitter& e) {
    return e.Exchange({local}, {.forward = CollectiveKind::kFromHost,
                                .backward = CollectiveKind::kToHost,
                                .overlaps = true});
  });
}

Split LocalGraph::LocalSplit(const Placement& placement) const {
  Placement whole = placement;
  whole.back() = {};
  return Conversion(whole, placement, mesh_, /*has_gradient=*/false).front().collective.target;
}

std::vector<ValueId> LocalGraph::Slice(ValueId local, ValueId global, const Placement& placement) {
  const Split split = LocalSplit(placement);
  const int64_t length = LocalType(model_.type(global), placement, mesh_).shape[split.dim];
  std::vector<ValueId> parts;
  EmitFor(global, [&](Emitter& e) {
    const Shape digits = {split.blocks, mesh_.back(), length / split.blocks};
    const Value unflattened = e.Op("unflatten.int", {Value{local}, split.dim, digits});
    const Value first = e.Op("unbind.int", {unflattened, split.dim + 1}, mesh_.back());
    for (ValueId id = first.id; id < first.id + mesh_.back(); ++id)
      parts.push_back(e.Op("flatten.using_ints", {Value{id}, split.dim, split.dim + 1}).id);
    return first;
  });
  return parts;
}

// The result lies in memory as the model's value does, so that its readers need no other copy.
ValueId LocalGraph::Join(absl::Span<const ValueId> parts, ValueId global,
                         const Placement& placement) {
  const TensorType& type = model_.type(global);
  Shape order(type.rank()), places(type.rank());
  absl::c_iota(order, 0);
  if (!type.strides.empty())
    std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) { return type.strides[dim]; });
  for (int place = 0; place < type.rank(); ++place) places[order[place]] = place;
  const Split split = LocalSplit(placement);
  const int64_t dim = places[split.dim];
  const Shape digits = {split.blocks,
                        LocalType(type, placement, mesh_).shape[split.dim] / split.blocks};
  return EmitFor(global, [&](Emitter& e) {
    std::vector<Value> blocks;
    for (ValueId part : parts)
      blocks.push_back(e.Op("unflatten.int", {e.Op("permute", {Value{part}, order}), dim, digits}));
    const Value joined = e.Op("cat", {ListOf(blocks), dim + 1});
    return e.Op("permute", {e.Op("flatten.using_ints", {joined, dim, dim + 1}), places});
  });
}

}  // namespace meshplan

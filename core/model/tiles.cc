#include "core/model/tiles.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "core/model/fusion/dataflow.h"
#include "core/model/layers.h"
#include "core/model/normalize.h"
#include "core/model/tiled_parts.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

// By NodeId: the loss's gradient passes through it to a parameter. That a value requires a gradient
// does not show this, since even a view that was taken without gradients does.
std::vector<bool> NodesInBackward(const Model& model) {
  const std::vector<Node>& nodes = model.graph.nodes;
  std::vector<bool> found(nodes.size()), is_trained(model.graph.value_names.size());
  std::vector<bool> is_needed = is_trained;
  for (const Input& input : model.graph.inputs) is_trained[input.value] = input.requires_grad;
  for (const Node& node : nodes) {
    const bool passes =
        !node.no_grad && absl::c_any_of(node.Operands(), [&](ValueId x) { return is_trained[x]; });
    for (ValueId output : node.outputs) is_trained[output] = passes && model.requires_grad(output);
  }
  is_needed[model.graph.outputs.front()] = true;
  for (NodeId id = static_cast<NodeId>(nodes.size()) - 1; id >= 0; --id) {
    found[id] =
        absl::c_any_of(nodes[id].outputs, [&](ValueId x) { return is_needed[x] && is_trained[x]; });
    for (ValueId operand : nodes[id].Operands())
      is_needed[operand] = is_needed[operand] || found[id];
  }
  return found;
}

// Appends a part's node to a graph. In its body every tensor has one dimension of rows.
class TileEmitter {
 public:
  TileEmitter(const Model& model, const TiledPart& part, const std::vector<bool>& in_backward,
              Graph& graph)
      : model_(model), part_(part), in_backward_(in_backward), graph_(graph) {}

  void Run() && {
    const Node& first = model_.graph.nodes[part_.widenings.begin()->first];
    Emitter e(graph_, {.name = first.name,
                       .module_path = part_.is_mlp ? CommonModule() : first.module_path});
    for (NodeId id : part_.nodes) TakeOperands(id, e);
    const size_t with_rows = read_.size();
    std::vector<ValueId> results;
    auto body = e.Nested(read_, [&] {
      std::vector<Value> outputs;
      for (NodeId id : part_.nodes) {
        AddToBody(id, e);
        for (ValueId output : model_.graph.nodes[id].outputs) {
          if (Leaves(output)) outputs.push_back({made_.at(results.emplace_back(output))});
        }
      }
      return outputs;
    });
    // What gets no gradient in the model must not get one of zeros.
    for (Value& operand : read_) {
      if (!trained_.contains(operand.id)) operand = e.Op("detach", {operand});
    }
    const std::span operands(read_);
    Value output =
        e.Op("meshplan::tiled",
             {ListOf(operands.first(with_rows)), ListOf(operands.subspan(with_rows)), /*size=*/0},
             static_cast<int>(results.size()));
    e.last().body = std::move(body);
    for (ValueId result : results) e.last().shapes.push_back(ShapeInBody(result));
    for (ValueId result : results) Finish(result, {output.id++});
  }

 private:
  std::string CommonModule() const {
    Path module = PathOf(model_.graph.nodes[*part_.nodes.begin()].module_path);
    for (NodeId id : part_.nodes)
      module.resize(CommonLength(module, PathOf(model_.graph.nodes[id].module_path)));
    return absl::StrJoin(module, ".");
  }

  bool Leaves(ValueId value) const {
    return absl::c_linear_search(model_.graph.outputs, value) ||
           !absl::c_all_of(model_.readers[value],
                           [&](NodeId id) { return part_.nodes.contains(id); });
  }

  // Those that come from outside.
  void TakeOperands(NodeId id, Emitter& e) {
    const Node& node = model_.graph.nodes[id];
    for (size_t i = 0; ValueId operand : node.Operands()) {
      const bool has_rows = HasRows(model_, node, i++);
      if (part_.nodes.contains(model_.producers[operand].value_or(-1))) continue;
      ValueId taken = operand;
      if (has_rows && part_.widenings.contains(id)) {
        taken = inputs_[id] = InputOf(part_.widenings.at(id), e);
      } else if (made_.contains(operand)) {
        taken = made_.at(operand);
      } else {
        if (has_rows) taken = ReadRows({operand}, model_.type(operand).dimensions(), e);
        made_[operand] = taken;
      }
      if (in_backward_[id]) trained_.insert(taken);
    }
  }

  // Its slices are taken before it widens.
  ValueId InputOf(const Widening& widening, Emitter& e) {
    Value rows = {model_.graph.nodes[widening.front()].Operands().front()};
    Sizes shape = model_.type(rows.id).dimensions();
    for (NodeId id : widening) {
      const Node& slice = model_.graph.nodes[id];
      if (slice.op != "aten.slice") continue;
      std::map<ValueId, ValueId> sliced = {{slice.Operands().front(), rows.id}};
      e.Copy(slice, sliced);
      const Sizes wide = model_.type(slice.outputs.front()).dimensions();
      std::copy(wide.begin(), wide.end() - 1, shape.begin());
      e.last().shapes = {shape};
      rows = {e.last().outputs.front()};
    }
    return ReadRows(rows, shape, e);
  }

  ValueId ReadRows(Value rows, const Sizes& shape, Emitter& e) {
    if (shape.size() > 1)
      rows = e.Op("flatten.using_ints", {rows, 0, -2}, {part_.rows, shape.back()});
    return read_.emplace_back(rows).id;
  }

  void AddToBody(NodeId id, Emitter& e) {
    Node node = model_.graph.nodes[id];
    const ValueId input = node.Operands().front(), output = node.outputs.front();
    if (node.op == "aten.slice" || IsReshape(node)) {
      made_[output] = node.no_grad ? e.Op("detach", {Value{made_.at(input)}}).id : made_.at(input);
      return;
    }
    const std::optional<std::string_view> total = TotalOf(model_, node);
    if (IsLoss(node)) node.Find("reduction")->data = kNoReduction;
    if (Argument* dim = node.Find("dim"))
      dim->data = std::holds_alternative<int64_t>(dim->data) ? Arg(1).data : Arg(Shape{1}).data;
    if (inputs_.contains(id)) {  // Another widening may take other slices of its input.
      node.args.front().data = Value{output};
      made_[output] = inputs_.at(id);
    }
    if (IsLoss(node) || !total) {
      e.Copy(node, made_);
      e.last().no_grad = node.no_grad;
    }
    if (!total || node.Find("ignore_index")) return;
    const Value terms = {made_.at(IsLoss(node) ? output : input)};
    made_[output] = e.Op(*total == "sum" ? "sum.dim_IntList" : "mean.dim",
                         {terms, Shape{1}, {"dtype", model_.type(output).dtype}})
                        .id;
    e.last().no_grad = node.no_grad;
  }

  Sizes ShapeInBody(ValueId result) const {
    const Sizes shape = model_.type(result).dimensions();
    const Node& maker = model_.graph.nodes[*model_.producers[result]];
    const bool has_columns =
        !TotalOf(model_, maker) && shape.size() == model_.type(maker.Operands().front()).rank();
    return has_columns ? Sizes{part_.rows, shape.back()} : Sizes{part_.rows};
  }

  // From the node's output to the model's value.
  void Finish(ValueId result, Value rows) {
    const Node& maker = model_.graph.nodes[*model_.producers[result]];
    Emitter e(graph_, maker);
    if (!in_backward_[*model_.producers[result]]) rows = e.Op("detach", {rows});
    const Sizes shape = model_.type(result).dimensions();
    if (const std::optional<std::string_view> total = TotalOf(model_, maker)) {
      e.Op(*total, {rows}, shape);
    } else {
      e.Op("reshape", {rows, shape}, shape);
    }
    e.last().outputs = {result};
  }

  const Model& model_;
  const TiledPart& part_;
  const std::vector<bool>& in_backward_;
  Graph& graph_;
  std::vector<Value> read_;           // The node's operands. Those with rows come first.
  std::set<ValueId> trained_;         // Those of them that get a gradient.
  std::map<NodeId, ValueId> inputs_;  // Those of the widenings.
  std::map<ValueId, ValueId> made_;   // For the model's values, those that the body has.
};

}  // namespace

std::optional<Graph> WithTiledParts(const Model& model, double mlp_bytes) {
  const std::vector<TiledPart> parts = FindTiledParts(model, mlp_bytes);
  if (parts.empty()) return std::nullopt;

  Graph graph = model.graph;
  graph.nodes.clear();
  const std::vector<bool> in_backward = NodesInBackward(model);
  std::vector<bool> writes;
  auto part = parts.begin();
  for (NodeId id = 0; id < model.graph.nodes.size(); ++id) {
    if (part == parts.end() || !(part->nodes.contains(id) || part->followers.contains(id))) {
      graph.nodes.push_back(model.graph.nodes[id]);
    } else if (id == *part->nodes.rbegin()) {
      TileEmitter(model, *part, in_backward, graph).Run();
      for (NodeId follower : part++->followers) graph.nodes.push_back(model.graph.nodes[follower]);
    }
    writes.resize(graph.nodes.size(), !model.trace.nodes[id].written.empty());
  }
  return Pruned(std::move(graph), std::move(writes));
}

}  // namespace meshplan

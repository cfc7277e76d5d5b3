#include "core/lowering/prologue.h"

#include <map>
#include <ranges>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/lowering/local_graph.h"

namespace meshplan {
namespace {

class PrologueBuilder {
 public:
  PrologueBuilder(const Model& model, const Mesh& mesh)
      : model_(model), mesh_(mesh), local_(model, mesh) {}

  Prologue Build(const std::vector<Demand>& demands) && {
    for (const Demand& demand : demands) Want(demand);
    std::map<NodeId, std::vector<Strategy>> strategies;
    for (NodeId id : std::views::reverse(model_.partition.side_nodes)) strategies[id] = Plan(id);

    Prologue prologue;
    for (const Input& input : model_.graph.inputs) {
      if (!sources_.contains(input.value)) continue;
      prologue.inputs.push_back(input.value);
      made_[{input.value, whole_}] = local_.AddInput(input.value, whole_);
    }
    for (const auto& [id, list] : strategies) {
      for (const Strategy& strategy : list) Emit(id, strategy);
    }
    for (const Demand& demand : demands) local_.graph().outputs.push_back(Get(demand));
    prologue.graph = std::move(local_.graph());
    return prologue;
  }

 private:
  void Want(const Demand& demand) { sources_[demand.value].try_emplace(demand.placement, whole_); }

  // The ways in which a node must run for its readers, all of which have been planned. Random
  // numbers and tensors that are written exist once, whole, so that all readers see the same.
  std::vector<Strategy> Plan(NodeId id) {
    const Node& node = model_.graph.nodes[id];
    const std::vector<ValueId> operands = node.Operands();
    std::vector<Strategy> strategies;
    if (!model_.is_pure[id]) {
      strategies.push_back(StrategyFor(model_.rules[id], 0, whole_, mesh_));
    } else {
      for (int i = 0; i < node.outputs.size(); ++i) {
        for (auto& [wanted, source] : sources_[node.outputs[i]]) {
          Strategy strategy = StrategyFor(model_.rules[id], i, wanted, mesh_);
          source = strategy.outputs[i];
          if (!absl::c_linear_search(strategies, strategy)) strategies.push_back(strategy);
        }
      }
    }
    for (const Strategy& strategy : strategies) {
      for (size_t i = 0; i < operands.size(); ++i) Want({operands[i], strategy.operands[i]});
    }
    return strategies;
  }

  void Emit(NodeId id, const Strategy& strategy) {
    const Node& node = model_.graph.nodes[id];
    std::vector<ValueId> operands = node.Operands();
    for (size_t i = 0; i < operands.size(); ++i) {
      operands[i] = Get({operands[i], strategy.operands[i]});
    }
    const std::vector<ValueId> outputs = local_.AddNode(id, strategy, operands);
    for (size_t i = 0; i < outputs.size(); ++i) {
      made_[{node.outputs[i], strategy.outputs[i]}] = outputs[i];
    }
  }

  ValueId Get(const Demand& demand) {
    if (const auto found = made_.find(demand); found != made_.end()) return found->second;
    const Placement& source = sources_.at(demand.value).at(demand.placement);
    return made_[demand] = local_.Convert(made_.at({demand.value, source}), demand.value, source,
                                          demand.placement);
  }

  const Model& model_;
  const Mesh& mesh_;
  const Placement whole_ = Placement(mesh_.size());
  LocalGraph local_;

  // By value and wanted placement: the placement in which it is computed, and then sliced.
  std::map<ValueId, std::map<Placement, Placement>> sources_;
  std::map<Demand, ValueId> made_;
};

}  // namespace

Demand::Demand(ValueId value, Placement wanted) : value(value), placement(std::move(wanted)) {
  for (int axis : AxesOf(placement, AxisPlacement::kBroadcast)) placement[axis] = {};
}

Prologue LowerPrologue(const Model& model, const Mesh& mesh, const std::vector<Demand>& demands) {
  return PrologueBuilder(model, mesh).Build(demands);
}

}  // namespace meshplan

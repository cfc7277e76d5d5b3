#include "core/lowering/prologue.h"

#include <map>
#include <ranges>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/lowering/local_graph.h"
#include "core/model/rows.h"

namespace meshplan {
namespace {

class PrologueBuilder {
 public:
  // The inputs that are not `given` are whole.
  PrologueBuilder(const Model& model, const Mesh& mesh, const std::vector<Demand>& demands,
                  std::map<ValueId, Placement> given = {})
      : model_(model),
        mesh_(mesh),
        demands_(demands),
        local_(model, mesh),
        held_(std::move(given)) {
    for (NodeId id : model_.partition.side_nodes) {
      if (!held_.empty() && model_.is_pure[id]) Follow(id);
    }
    for (const Demand& demand : demands) Want(demand);
    for (NodeId id : std::views::reverse(model_.partition.side_nodes)) strategies_[id] = Plan(id);
  }

  // The placements in which an input is read.
  std::vector<Placement> Wanted(ValueId input) const {
    std::vector<Placement> wanted;
    const auto found = sources_.find(input);
    if (found == sources_.end()) return wanted;
    for (const auto& [placement, source] : found->second) wanted.push_back(placement);
    return wanted;
  }

  // An input comes in this placement, from which each that is wanted is a slice.
  void Give(ValueId input, const Placement& placement) {
    held_[input] = placement;
    for (auto& [wanted, source] : sources_.at(input)) source = placement;
  }

  Prologue Build() && {
    Prologue prologue;
    for (const Input& input : model_.graph.inputs) {
      if (!sources_.contains(input.value)) continue;
      const Demand& given = prologue.inputs.emplace_back(input.value, Held(input.value));
      made_[given] = local_.AddInput(input.value, given.placement);
    }
    for (const auto& [id, list] : strategies_) {
      for (const Strategy& strategy : list) Emit(id, strategy);
    }
    for (const Demand& demand : demands_) local_.graph().outputs.push_back(Get(demand));
    prologue.graph = std::move(local_.graph());
    return prologue;
  }

 private:
  const Placement& Held(ValueId value) const {
    const auto found = held_.find(value);
    return found == held_.end() ? whole_ : found->second;
  }

  std::vector<Placement> HeldOperands(NodeId id) const {
    std::vector<Placement> placements;
    for (ValueId operand : model_.graph.nodes[id].Operands()) placements.push_back(Held(operand));
    return placements;
  }

  // What is computed from a device's own rows stays with it.
  void Follow(NodeId id) {
    const Strategy strategy = StrategyFollowing(model_.rules[id], HeldOperands(id), mesh_);
    for (size_t i = 0; i < strategy.outputs.size() && !strategy.split_axes.empty(); ++i) {
      held_[model_.graph.nodes[id].outputs[i]] = strategy.outputs[i];
    }
  }

  void Want(const Demand& demand) {
    sources_[demand.value].try_emplace(demand.placement,
                                       model_.input(demand.value) ? Held(demand.value) : whole_);
  }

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
          Strategy strategy = StrategyFor(model_.rules[id], i, wanted, mesh_, HeldOperands(id));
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
  const std::vector<Demand>& demands_;
  const Placement whole_ = Placement(mesh_.size());
  LocalGraph local_;
  std::map<ValueId, Placement> held_;  // Of those that follow from rows which are dealt out.
  std::map<NodeId, std::vector<Strategy>> strategies_;

  // By value and wanted placement: the placement in which it is computed, and then converted.
  std::map<ValueId, std::map<Placement, Placement>> sources_;
  std::map<Demand, ValueId> made_;
};

// The splits of a placement that deal out rows from `first` on, each axis inside the ones before.
Placement RowSplits(const Placement& placement, Split first, const Mesh& mesh) {
  Placement rows(mesh.size());
  for (int axis : AxesOf(placement, AxisPlacement::kShard)) {
    if (placement[axis].split != first) continue;
    rows[axis] = placement[axis];
    first.blocks *= mesh[axis];
  }
  return rows;
}

// Whether all its splits are of the first digit of dimension 0.
bool SplitsOnlyRows(const TensorType& type, const Placement& placement) {
  return absl::c_all_of(AxesOf(placement, AxisPlacement::kShard), [&](int axis) {
    return InDigits(type.size(0).digits(), placement[axis].split.blocks).digit == 0;
  });
}

}  // namespace

Demand::Demand(ValueId value, Placement wanted) : value(value), placement(std::move(wanted)) {
  for (int axis : AxesOf(placement, AxisPlacement::kBroadcast)) placement[axis] = {};
}

Prologue LowerBatchPrologue(const Model& batch, const Mesh& mesh, int micro_batches,
                            const std::vector<Demand>& demands) {
  PrologueBuilder from_whole(batch, mesh, demands);
  std::map<ValueId, Placement> given;
  const Size count_of_rows = RowCount(batch.graph);
  for (const Input& each : batch.graph.inputs) {
    if (each.kind != InputKind::kUser || each.type.rank() == 0) continue;
    // In one micro-batch, a tensor whose length varies can be dealt out as rows are.
    const Size first = each.type.size(0);
    if (first.varies() ? first != count_of_rows && micro_batches > 1
                       : first.bound() != count_of_rows.bound())
      continue;
    const ValueId input = each.value;
    int64_t parts = 1;
    for (const Placement& wanted : from_whole.Wanted(input)) {
      const Placement rows = RowSplits(wanted, {0, micro_batches}, mesh);
      const int64_t count = GroupSize(mesh, AxesOf(rows, AxisPlacement::kShard));
      if (count <= parts || !SplitsOnlyRows(batch.type(input), rows)) continue;
      parts = count;
      given[input] = rows;
    }
  }
  if (given.empty()) return std::move(from_whole).Build();
  return PrologueBuilder(batch, mesh, demands, std::move(given)).Build();
}

Prologue LowerStagePrologue(const Model& part, const Mesh& mesh,
                            const std::vector<Demand>& demands) {
  PrologueBuilder from_whole(part, mesh, demands);
  for (const Input& input : part.graph.inputs) {
    const std::optional<Split>& cut = part.part->inputs[input.value].cut;
    const std::vector<Placement> wanted = from_whole.Wanted(input.value);
    if (!cut || wanted.empty()) continue;
    Placement common = wanted.front();
    for (const Placement& other : wanted) {
      for (int axis = 0; axis < mesh.size(); ++axis) {
        if (common[axis] != other[axis]) common[axis] = {};
      }
    }
    from_whole.Give(input.value, RowSplits(common, *cut, mesh));
  }
  return std::move(from_whole).Build();
}

}  // namespace meshplan

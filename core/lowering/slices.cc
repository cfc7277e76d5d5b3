#include "core/lowering/slices.h"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/sharding/conversion.h"

namespace meshplan {
namespace {

// Follows one split of a first value through the nodes after it.
class RunFinder {
 public:
  RunFinder(const Model& model, const Layout& layout) : model_(model), layout_(layout) {}

  // Whether a run can gain by beginning or ending with this node.
  bool Matters(NodeId id) const { return IsCostly(id) || Communicates(id); }

  bool Communicates(NodeId id) const {
    const Strategy& strategy = *layout_.strategies[id];
    const auto exchanges = [&](ValueId value, const Placement& other, bool is_read) {
      if (!model_.partition.searched[value] || !model_.reads_batch[value]) return false;
      const Placement held = layout_.PlacementOf(value, model_);
      return absl::c_any_of(
          Conversion(is_read ? held : other, is_read ? other : held, layout_.mesh,
                     model_.requires_grad(value)),
          [](const ConversionStep& step) { return step.collective.communicates(); });
    };
    bool found = model_.rules[id].first_of_experts && !strategy.lowered_axes.empty();
    const Node& node = model_.graph.nodes[id];
    for (int i = 0; ValueId value : node.Operands())
      found |= exchanges(value, strategy.operands[i++], /*is_read=*/true);
    for (int i = 0; ValueId value : node.outputs)
      found |= exchanges(value, strategy.outputs[i++], /*is_read=*/false);
    return found;
  }

  SlicedRun Follow(std::span<const NodeId> nodes, ValueId first, const Split& split) {
    slices_ = {{first, {{AxisPlacement::kShard, split}}}};
    SlicedRun run;
    bool is_costly = false, communicates = false;
    for (size_t position = 0; position < nodes.size(); ++position) {
      const NodeId id = nodes[position];
      const auto is_sliced = [&](ValueId value) { return slices_.contains(value); };
      if (model_.trace.nodes[id].is_random || HasEffect(model_.graph.nodes[id])) break;
      if (absl::c_none_of(model_.graph.nodes[id].Operands(), is_sliced)) continue;
      std::optional<Strategy> strategy = Slice(id);
      if (!strategy) break;
      run.strategies[id] = *std::move(strategy);
      is_costly |= IsCostly(id);
      communicates |= Communicates(id);
      if (is_costly && communicates && Matters(id)) run.size = position + 1;
    }
    if (run.size == 0) return {};
    run.strategies.erase(run.strategies.upper_bound(nodes[run.size - 1]), run.strategies.end());
    return run;
  }

 private:
  bool IsCostly(NodeId id) const { return model_.trace.nodes[id].forward.is_costly(); }

  // Nothing unless the node gives a slice of each output from those of its operands.
  std::optional<Strategy> Slice(NodeId id) {
    const Node& node = model_.graph.nodes[id];
    if (node.backward) return std::nullopt;  // The user's own gradient may mix the tokens.
    const std::vector<ValueId> operands = node.Operands();
    std::vector<Placement> known;
    known.reserve(operands.size());
    for (ValueId value : operands)
      known.push_back(slices_.contains(value) ? slices_.at(value) : Placement(1));
    Strategy own = StrategyFollowing(model_.rules[id], known, {layout_.overlap.slices});
    const Strategy& given = *layout_.strategies[id];
    for (size_t i = 0; i < operands.size(); ++i) {
      const bool is_whole = own.operands[i][0].kind == AxisPlacement::kBroadcast;
      if (is_whole ? slices_.contains(operands[i])
                   : !Take(operands[i], own.operands[i], given.operands[i]))
        return std::nullopt;
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!Take(node.outputs[i], own.outputs[i], given.outputs[i])) return std::nullopt;
    }
    return own;
  }

  // Whether a value can have these slices, both where the node has it and between nodes.
  bool Take(ValueId value, const Placement& slices, const Placement& at_node) {
    const auto& [kind, split] = slices.front();
    const bool is_searched = model_.partition.searched[value];
    if (kind != AxisPlacement::kShard || model_.type(value).size(split.dim).varies() ||
        (is_searched && !model_.reads_batch[value]))
      return false;
    const auto leaves_room = [&](const Placement& placement) {
      return absl::c_all_of(AxesOf(placement, AxisPlacement::kShard), [&](int axis) {
        return AreDisjoint(placement[axis].split, layout_.mesh[axis], split,
                           layout_.overlap.slices);
      });
    };
    return leaves_room(at_node) &&
           (!is_searched || leaves_room(layout_.PlacementOf(value, model_))) &&
           slices_.try_emplace(value, slices).first->second == slices;
  }

  const Model& model_;
  const Layout& layout_;
  std::map<ValueId, Placement> slices_;
};

// Slices lie inside the parts of any axes that split the same dimension.
std::set<int64_t> BlockCountsOn(const Mesh& mesh) {
  std::set<int64_t> counts = {1};
  for (int size : mesh) {
    for (int64_t count : std::set(counts)) counts.insert(count * size);
  }
  return counts;
}

}  // namespace

SlicedRun FindSlicedRun(const Model& model, const Layout& layout, std::span<const NodeId> nodes) {
  RunFinder finder(model, layout);
  if (layout.overlap.slices == 1 || !finder.Matters(nodes.front())) return {};
  const std::vector<ValueId> operands = model.graph.nodes[nodes.front()].Operands();
  const auto first = absl::c_find_if(operands, [&](ValueId value) {
    return model.partition.searched[value] && model.reads_batch[value];
  });
  SlicedRun longest;
  for (int dim = 0; first != operands.end() && dim < model.type(*first).rank(); ++dim) {
    for (int64_t blocks : BlockCountsOn(layout.mesh)) {
      if (model.type(*first).shape[dim] % (blocks * layout.overlap.slices) != 0) continue;
      SlicedRun run = finder.Follow(nodes, *first, {dim, blocks});
      if (run.size > longest.size) longest = std::move(run);
    }
  }
  return longest;
}

Placement WithSlices(Placement placement, const Placement& of_slices) {
  placement.push_back(of_slices.front());
  return placement;
}

Strategy WithSlices(Strategy strategy, const Strategy& of_slices) {
  strategy.split_axes.push_back(static_cast<int>(strategy.outputs.front().size()));
  for (size_t i = 0; i < strategy.operands.size(); ++i)
    strategy.operands[i].push_back(of_slices.operands[i].front());
  for (size_t i = 0; i < strategy.outputs.size(); ++i)
    strategy.outputs[i].push_back(of_slices.outputs[i].front());
  return strategy;
}

}  // namespace meshplan

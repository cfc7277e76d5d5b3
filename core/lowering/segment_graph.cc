#include "core/lowering/segment_graph.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "core/lowering/local_graph.h"
#include "core/lowering/segment_key.h"
#include "core/lowering/slices.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

class SegmentLowering {
 public:
  SegmentLowering(const Model& model, const Layout& layout, std::span<const NodeId> nodes)
      : model_(model), layout_(layout), nodes_(nodes), local_(model, layout.mesh) {}

  SegmentGraph Run() && {
    AddInputs();
    for (std::span<const NodeId> rest = nodes_; !rest.empty();) {
      const SlicedRun run = FindSlicedRun(model_, layout_, rest);
      run.size == 0 ? AddWhole(rest.front()) : AddSliced(rest.first(run.size), run.strategies);
      rest = rest.subspan(std::max<size_t>(run.size, 1));
    }
    for (NodeId id : nodes_) {
      for (ValueId value : model_.graph.nodes[id].outputs) {
        if (!model_.IsReadAfter(value, nodes_.back())) continue;
        local_.graph().outputs.push_back(held_.at(value).local);
        result_.outputs.push_back(value);
      }
    }
    result_.graph = std::make_shared<const Graph>(std::move(local_.graph()));
    return std::move(result_);
  }

 private:
  struct Held {
    ValueId local = 0;
    Placement placement;
  };
  using Values = absl::flat_hash_map<ValueId, Held>;

  // Gives the nodes that have no origin yet this one.
  void Claim(NodeId id, bool is_own = false) {
    result_.origins.resize(local_.graph().nodes.size(), {id, is_own});
  }

  void AddInputs() {
    std::vector<ValueId>& inputs = result_.inputs;
    for (NodeId id : nodes_) {
      for (ValueId value : model_.graph.nodes[id].Operands()) {
        if (model_.partition.searched[value] && model_.producers[value] < nodes_.front() &&
            !absl::c_linear_search(inputs, value))
          inputs.push_back(value);
      }
    }
    std::ranges::stable_partition(inputs, [&](ValueId value) { return !model_.input(value); });
    for (ValueId value : inputs) {
      const Placement placement = layout_.PlacementOf(value, model_);
      Held& held = held_[value] = {local_.AddInput(value, placement), placement};
      if (layout_.gathered_in_fp8.contains(value))
        held.local = local_.FromFp8(held.local, value, !layout_.MultipliesInFp8(value, model_));
      const Input* parameter = model_.input(value);
      if (parameter == nullptr || layout_.storage.at(value).needs_group()) continue;
      local_.graph().inputs.back().type.dtype = parameter->stored();
      if (parameter->stored() != parameter->type.dtype) uncast_.insert(value);
      if (layout_.storage.at(value).on_host) held.local = local_.FromHost(held.local, value);
    }
    Claim(nodes_.front());
  }

  // `readers` are all that will read the result.
  ValueId Convert(const Held& held, ValueId value, const Placement& to,
                  std::span<const NodeId> readers) {
    const auto reads_fp8 = [&](NodeId id) {
      const Strategy& strategy = *layout_.strategies[id];
      const std::vector<ValueId> operands = model_.graph.nodes[id].Operands();
      return strategy.implementation == kInFp8 && operands[0] == value && operands[1] != value &&
             std::equal(strategy.operands[0].begin(), strategy.operands[0].end(), to.begin());
    };
    const auto trains = [&](NodeId id) {
      return model_.requires_grad(model_.graph.nodes[id].Operands()[1]);
    };
    if (held.placement == to || readers.empty() || !absl::c_all_of(readers, reads_fp8))
      return local_.Convert(held.local, value, held.placement, to);
    return local_.ConvertForFp8(held.local, value, held.placement, to,
                                absl::c_any_of(readers, trains));
  }

  // Of a value that is not sliced. `reader` is left out if several share the result.
  ValueId Read(ValueId value, const Placement& placement, std::span<const NodeId> reader = {}) {
    if (!model_.partition.searched[value]) {
      const auto [side, is_new] = sides_.try_emplace({value, placement});
      if (is_new) {
        side->second = local_.AddInput(value, placement);
        result_.sides.push_back(side->first);
      }
      return side->second;
    }
    Held& held = held_.at(value);
    if (uncast_.erase(value) > 0) {
      held.local = local_.Apply("to.dtype", {Value{held.local}, model_.type(value).dtype},
                                {.name = model_.graph.value_names[value]});
    }
    return Convert(held, value, placement, reader);
  }

  // Adds the node's outputs to `values`, which only nodes up to `last` read.
  void AddNode(NodeId id, const Strategy& strategy, const std::vector<ValueId>& operands,
               NodeId last, Values& values) {
    Claim(id);
    const std::vector<ValueId> outputs = local_.AddNode(id, strategy, operands);
    Claim(id, /*is_own=*/true);
    for (size_t i = 0; i < outputs.size(); ++i) {
      const ValueId value = model_.graph.nodes[id].outputs[i];
      Placement to = strategy.outputs[i];
      std::ranges::copy(layout_.PlacementOf(value, model_), to.begin());
      std::span<const NodeId> readers = model_.readers[value];
      if (model_.IsReadAfter(value, last)) readers = {};
      values[value] = {Convert({outputs[i], strategy.outputs[i]}, value, to, readers), to};
    }
    Claim(id);
  }

  void AddWhole(NodeId id) {
    const Strategy& strategy = *layout_.strategies[id];
    std::vector<ValueId> operands = model_.graph.nodes[id].Operands();
    for (size_t i = 0; i < operands.size(); ++i)
      operands[i] = Read(operands[i], strategy.operands[i], {&id, 1});
    AddNode(id, strategy, operands, nodes_.back(), held_);
  }

  void AddSliced(std::span<const NodeId> nodes, const std::map<NodeId, Strategy>& strategies) {
    for (NodeId id : nodes) {
      if (!strategies.contains(id)) AddWhole(id);
    }
    Mesh mesh = layout_.mesh;
    mesh.push_back(layout_.overlap.slices);
    local_.set_mesh(mesh);
    std::vector<Values> slices(layout_.overlap.slices);
    const auto ready = PrepareOperands(strategies, slices);

    std::vector<size_t> begins;  // Of each slice's nodes.
    for (size_t slice = 0; slice < slices.size(); ++slice) {
      begins.push_back(local_.graph().nodes.size());
      for (const auto& [id, own] : strategies) {
        const Strategy strategy = WithSlices(*layout_.strategies[id], own);
        std::vector<ValueId> operands = model_.graph.nodes[id].Operands();
        for (size_t i = 0; i < operands.size(); ++i) {
          const auto found = ready.find({id, i});
          operands[i] = found != ready.end() ? found->second[slice]
                                             : Convert(slices[slice].at(operands[i]), operands[i],
                                                       strategy.operands[i], {&id, 1});
        }
        AddNode(id, strategy, operands, nodes.back(), slices[slice]);
      }
    }
    TakeTurns(begins);

    for (const auto& [id, own] : strategies) {
      for (ValueId value : model_.graph.nodes[id].outputs) {
        if (!model_.IsReadAfter(value, nodes.back())) continue;
        std::vector<ValueId> parts;
        parts.reserve(slices.size());
        for (const Values& slice : slices) parts.push_back(slice.at(value).local);
        held_[value] = {local_.Join(parts, value, slices.front().at(value).placement),
                        layout_.PlacementOf(value, model_)};
      }
    }
    Claim(nodes.back());
    local_.set_mesh(layout_.mesh);
  }

  // Slices the earlier activations that a run reads, which each slice then converts for itself.
  // Returns the other earlier operands, as each slice needs them, by node and position.
  std::map<std::pair<NodeId, size_t>, std::vector<ValueId>> PrepareOperands(
      const std::map<NodeId, Strategy>& strategies, std::vector<Values>& slices) {
    std::map<std::pair<NodeId, size_t>, std::vector<ValueId>> ready;
    for (const auto& [id, own] : strategies) {
      const std::vector<ValueId> operands = model_.graph.nodes[id].Operands();
      for (size_t i = 0; i < operands.size(); ++i) {
        const ValueId value = operands[i];
        const Placement& wanted = layout_.strategies[id]->operands[i];
        if (own.operands[i][0].kind != AxisPlacement::kShard) {
          ready[{id, i}].assign(slices.size(), Read(value, wanted));
        } else if (!model_.partition.searched[value]) {
          ready[{id, i}] =
              local_.Slice(Read(value, wanted), value, WithSlices(wanted, own.operands[i]));
        } else if (held_.contains(value) && !slices.front().contains(value)) {
          const Placement placement = WithSlices(held_.at(value).placement, own.operands[i]);
          for (int slice = 0; ValueId part : local_.Slice(held_.at(value).local, value, placement))
            slices[slice++][value] = {part, placement};
        }
      }
      Claim(id);
    }
    return ready;
  }

  // Each slice runs until it has started a collective, and then lets the next one go on.
  void TakeTurns(const std::vector<size_t>& begins) {
    std::vector<Node>& nodes = local_.graph().nodes;
    std::map<std::pair<int, size_t>, std::pair<Node, SegmentGraph::Origin>> by_turn;
    int turn = 0;
    for (size_t at = begins.front(); at < nodes.size(); ++at) {
      if (absl::c_binary_search(begins, at)) turn = 0;
      std::optional<Collective>& collective = nodes[at].collective;
      const bool overlaps = collective && collective->communicates() && collective->uneven.empty();
      if (overlaps) collective->overlaps = true;
      by_turn[{turn, at}] = {std::move(nodes[at]), result_.origins[at]};
      turn += overlaps;
    }
    for (size_t at = begins.front(); auto& [place, entry] : by_turn) {
      std::tie(nodes[at], result_.origins[at]) = std::move(entry);
      ++at;
    }
  }

  const Model& model_;
  const Layout& layout_;
  const std::span<const NodeId> nodes_;
  LocalGraph local_;
  Values held_;
  std::map<Demand, ValueId> sides_;
  std::set<ValueId> uncast_;  // Master weights that no group casts, until their first reader does.
  SegmentGraph result_;
};

}  // namespace

SegmentGraph SegmentCache::Lower(std::span<const NodeId> nodes) {
  SegmentKey key(model_, layout_, nodes);
  const auto [found, is_new] = entries_.try_emplace(key.key.bytes());
  Entry& first = found->second;
  if (is_new) {
    first = {SegmentLowering(model_, layout_, nodes).Run(),
             {nodes.begin(), nodes.end()},
             std::move(key.places)};
    return first.lowered;
  }
  SegmentGraph own = first.lowered;
  const auto rename = [&](ValueId& value) { value = key.values[first.places.at(value)]; };
  std::ranges::for_each(own.inputs, rename);
  std::ranges::for_each(own.outputs, rename);
  for (Demand& side : own.sides) rename(side.value);
  for (SegmentGraph::Origin& origin : own.origins)
    origin.node = nodes[std::ranges::lower_bound(first.nodes, origin.node) - first.nodes.begin()];
  return own;
}

}  // namespace meshplan

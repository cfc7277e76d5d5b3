#include "core/sharding/lowering.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/graph/key.h"
#include "core/sharding/local_graph.h"
#include "core/sharding/prologue.h"

namespace meshplan {
namespace {

class Lowering {
 public:
  Lowering(const Model& model, const Layout& layout) : model_(model), layout_(layout) {}

  Program Run() && {
    program_.mesh = layout_.mesh;
    program_.fixed_arguments = model_.graph.fixed_arguments;
    AddInputs();
    AddSegments();
    program_.loss = program_.segments.back().outputs.front();

    std::vector<ValueId> tied;
    for (const Input& input : model_.graph.inputs) {
      if (model_.partition.tied[input.value]) tied.push_back(input.value);
    }
    program_.stages = {
        {.end = static_cast<int>(program_.segments.size()), .shared_groups = AddGroups(tied)}};

    Prologue prologue = LowerPrologue(model_, layout_.mesh, demands_);
    for (ValueId input : prologue.inputs) program_.prologue.inputs.push_back(names_.at(input));
    program_.prologue.graph = AddGraph(std::move(prologue.graph));
    return std::move(program_);
  }

 private:
  // A local value, and the placement that it is in.
  using Held = std::pair<ValueId, Placement>;

  void AddInputs() {
    for (const Input& input : model_.graph.inputs) {
      const std::string& name = names_[input.value] =
          namer_.Unique(model_.graph.value_names[input.value]);
      if (input.kind != InputKind::kParameter) {
        program_.inputs.push_back({name, input});
        continue;
      }
      const auto shared = layout_.shared.find(input.value);
      parameter_index_[input.value] = static_cast<int>(program_.parameters.size());
      placements_[input.value] = shared == layout_.shared.end() ? whole_ : shared->second;
      program_.parameters.push_back({name, input, placements_[input.value]});
    }
  }

  // The name under which segments get a side value.
  const std::string& SideName(const Demand& demand) {
    if (model_.input(demand.value) && demand.placement == whole_) return names_.at(demand.value);
    const auto [found, is_new] = side_names_.try_emplace(demand);
    if (is_new) {
      found->second = namer_.Unique(model_.graph.value_names[demand.value]);
      demands_.push_back(demand);
      program_.prologue.outputs.push_back(found->second);
    }
    return found->second;
  }

  void AddSegments() {
    std::vector<Region> regions = layout_.checkpoints.regions;
    std::set<NodeId> borders;
    for (const Region& region : regions) borders.insert({region.begin, region.end});
    std::vector<NodeId> firsts;  // Of the program's segments.
    for (const Partition::Segment& segment : model_.partition.segments) {
      for (auto first = segment.nodes.begin(); first != segment.nodes.end();) {
        const auto border = borders.upper_bound(*first);
        const auto end = border == borders.end() ? segment.nodes.end()
                                                 : std::ranges::lower_bound(segment.nodes, *border);
        AddSegment({first, end});
        firsts.push_back(*std::exchange(first, end));
      }
    }
    for (Region& region : regions) {
      for (int* border : {&region.begin, &region.end}) {
        *border = static_cast<int>(std::ranges::lower_bound(firsts, *border) - firsts.begin());
      }
    }
    program_.regions = std::move(regions);
  }

  // The searched values that the nodes read and do not make, with the parameters last.
  std::vector<ValueId> InputsOf(std::span<const NodeId> nodes) const {
    std::vector<ValueId> inputs;
    for (NodeId id : nodes) {
      for (ValueId operand : model_.graph.nodes[id].Operands()) {
        if (placements_.contains(operand) && !absl::c_linear_search(inputs, operand)) {
          inputs.push_back(operand);
        }
      }
    }
    std::ranges::stable_partition(inputs, [&](ValueId value) { return !model_.input(value); });
    return inputs;
  }

  void AddSegment(std::span<const NodeId> nodes) {
    Segment segment;
    LocalGraph local(model_, layout_.mesh);
    absl::flat_hash_map<ValueId, Held> held;
    std::map<Demand, ValueId> sides;
    const auto read = [&](ValueId value, const Placement& placement) {
      if (model_.partition.searched[value]) {
        const auto& [source, from] = held.at(value);
        return local.Convert(source, value, from, placement);
      }
      const auto [side, is_new] = sides.try_emplace({value, placement});
      if (is_new) {
        side->second = local.AddInput(value, placement);
        segment.inputs.push_back(SideName(side->first));
      }
      return side->second;
    };

    std::vector<ValueId> inputs = InputsOf(nodes);
    for (ValueId value : inputs) {
      held[value] = {local.AddInput(value, placements_.at(value)), placements_.at(value)};
      segment.inputs.push_back(names_.at(value));
    }
    for (NodeId id : nodes) {
      const Node& node = model_.graph.nodes[id];
      const Strategy& strategy = *layout_.strategies[id];
      std::vector<ValueId> operands = node.Operands();
      for (size_t i = 0; i < operands.size(); ++i) {
        operands[i] = read(operands[i], strategy.operands[i]);
      }
      auto emitted = static_cast<NodeId>(local.graph().nodes.size());
      const std::vector<ValueId> outputs = local.AddNode(id, strategy, operands);
      if (absl::c_binary_search(layout_.checkpoints.keep, id)) {
        while (emitted < local.graph().nodes.size()) segment.keep.push_back(emitted++);
      }
      for (size_t i = 0; i < outputs.size(); ++i) {
        const ValueId value = node.outputs[i];
        const auto shared = layout_.shared.find(value);
        const Placement& to = shared == layout_.shared.end() ? strategy.outputs[i] : shared->second;
        held[value] = {local.Convert(outputs[i], value, strategy.outputs[i], to), to};
        const std::vector<NodeId>& readers = model_.readers[value];
        if (value != model_.graph.outputs.front() &&
            (readers.empty() || readers.back() <= nodes.back()))
          continue;
        local.graph().outputs.push_back(held[value].first);
        segment.outputs.push_back(names_[value] = namer_.Unique(model_.graph.value_names[value]));
        placements_[value] = to;
      }
      segment.origins.resize(local.graph().nodes.size(), id);
    }
    segment.graph = AddGraph(std::move(local.graph()));

    std::erase_if(inputs, [&](ValueId value) {
      return !model_.input(value) || model_.partition.tied[value];
    });
    segment.groups = AddGroups(inputs);
    program_.segments.push_back(std::move(segment));
  }

  int AddGraph(Graph graph) {
    // A value's strides depend on the conversions before it, so the program promises none.
    for (Input& input : graph.inputs) input.type.strides.clear();
    const auto [found, is_new] =
        graph_index_.try_emplace(Key().Add(graph).bytes(), program_.graphs.size());
    if (is_new) program_.graphs.push_back(std::move(graph));
    return found->second;
  }

  // Groups the parameters that are stored alike. The largest group is the outermost, since that is
  // the one which FSDP2 prefetches in backward.
  std::vector<int> AddGroups(const std::vector<ValueId>& parameters) {
    std::map<std::pair<Storage, std::string_view>, int> index;
    std::map<int, int64_t> bytes;
    std::vector<int> groups;
    for (ValueId parameter : parameters) {
      const Storage& storage = layout_.storage.at(parameter);
      if (!storage.needs_group()) continue;
      const TensorType type =
          LocalType(model_.type(parameter), layout_.shared.at(parameter), layout_.mesh);
      const auto [group, is_new] =
          index.try_emplace({storage, type.dtype.name()}, program_.groups.size());
      if (is_new) {
        program_.groups.push_back({.storage = storage});
        groups.push_back(group->second);
      }
      program_.groups[group->second].parameters.push_back(parameter_index_.at(parameter));
      bytes[group->second] += type.bytes();
    }
    std::ranges::stable_sort(groups, std::greater(), [&](int group) { return bytes.at(group); });
    return groups;
  }

  const Model& model_;
  const Layout& layout_;
  const Placement whole_ = Placement(layout_.mesh.size());
  Program program_;
  Namer namer_;
  std::map<ValueId, std::string> names_;  // Of inputs, and of the outputs of segments.
  absl::flat_hash_map<ValueId, Placement> placements_;  // Of those that are searched.
  std::map<Demand, std::string> side_names_;
  std::vector<Demand> demands_;  // In the order of the prologue's outputs.
  absl::flat_hash_map<ValueId, int> parameter_index_;
  absl::flat_hash_map<std::string, int> graph_index_;
};

}  // namespace

Program Lower(const Model& model, const Layout& layout) { return Lowering(model, layout).Run(); }

}  // namespace meshplan

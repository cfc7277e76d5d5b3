#include "core/lowering/lowering.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/graph/key.h"
#include "core/lowering/local_graph.h"
#include "core/lowering/prologue.h"
#include "core/lowering/segment_graph.h"
#include "core/model/rows.h"

namespace meshplan {
namespace {

class Lowering {
 public:
  Lowering(const Model& model, const Layout& layout)
      : model_(model), batch_(model.part ? *model.part->whole : model), layout_(layout) {
    for (const Region& region : layout.checkpoints.regions)
      borders_.insert({region.begin, region.end});
  }

  Program Run() && {
    program_.mesh = layout_.mesh;
    program_.idle_bytes = layout_.idle_bytes;
    program_.starts_with_gradients = model_.starts_with_gradients;
    program_.prefetch_depth = layout_.overlap.prefetch_depth;
    program_.symbols = model_.symbols;
    program_.fixed_arguments = batch_.graph.fixed_arguments;
    AddSchedule();
    AddInputs();
    std::vector<int> cuts = layout_.cuts;
    cuts.push_back(static_cast<int>(model_.partition.segments.size()));
    for (int begin = 0; int end : cuts) AddStage(std::exchange(begin, end), end);
    AddRegions();
    program_.loss = names_.at(model_.graph.outputs.front());
    for (size_t i = 1; i < model_.graph.outputs.size(); ++i) {
      const auto& [name, is_update] = model_.graph.output_names[i - 1];
      std::optional<RowSplit> rows;
      if (model_.part && model_.part->outputs[i]) {
        const Split& split = *model_.part->outputs[i];
        rows = {split, batch_.type(batch_.graph.outputs[i]).size(split.dim)};
      }
      program_.outputs.push_back({name, names_.at(model_.graph.outputs[i]), rows, is_update});
    }
    AddBatchPrologue(model_.part ? sources_ : sides_);
    return std::move(program_);
  }

 private:
  // What a prologue must compute.
  struct Orders {
    std::vector<Demand> demands;
    std::vector<std::string> names;
  };

  void AddSchedule() {
    const PipelineShape shape = {layout_.meshes, static_cast<int>(layout_.cuts.size()) + 1,
                                 model_.micro_batches()};
    program_.schedule = {shape.micro_batches, shape.meshes, {}, {}, RowCount(batch_.graph).bound()};
    program_.schedule.folds = layout_.schedule->folds && shape.stages > shape.meshes;
    for (int mesh = 0; mesh < shape.meshes; ++mesh) {
      program_.schedule.actions.push_back(ActionsOf(*layout_.schedule, shape, mesh));
    }
  }

  void AddInputs() {
    for (Input input : batch_.graph.inputs) {
      const std::string& name = batch_names_[input.value] =
          namer_.Unique(batch_.graph.value_names[input.value]);
      input.type.sizes = batch_.type(input.value).sizes;  // With its digits in order.
      if (input.kind != InputKind::kParameter) program_.inputs.emplace_back(name, input);
    }
    for (Input input : model_.graph.inputs) {
      if (input.kind != InputKind::kParameter) continue;
      const std::string& name = names_[input.value] = InputName({input.value, whole_});
      const auto storage = layout_.storage.find(input.value);
      parameter_index_[input.value] = static_cast<int>(program_.parameters.size());
      input.type.dtype = input.stored();
      program_.parameters.push_back({name, input, layout_.PlacementOf(input.value, model_),
                                     storage != layout_.storage.end() && storage->second.on_host,
                                     layout_.gathered_in_fp8.contains(input.value)});
    }
  }

  // The name under which a stage gets an input of the model.
  std::string InputName(const Demand& demand) {
    const auto [value, cut] =
        model_.part ? model_.part->inputs[demand.value] : MicroBatch::Source{demand.value};
    if (IsAlwaysWhole(batch_, value) && !cut) return batch_names_.at(value);
    // Its rows are split within each micro-batch.
    Placement placement = demand.placement;
    for (int axis : AxesOf(placement, AxisPlacement::kShard)) {
      placement[axis].split.blocks *= model_.micro_batches();
    }
    const auto [found, is_new] = source_names_.try_emplace(demand);
    if (!is_new) return found->second;
    sources_.demands.emplace_back(value, placement);
    sources_.names.push_back(found->second = namer_.Unique(batch_.graph.value_names[value]));
    if (cut) {
      const Size rows = LocalType(batch_.type(value), placement, layout_.mesh).size(cut->dim);
      program_.schedule.splits[found->second] = {*cut, rows};
    }
    return found->second;
  }

  // Only a prologue knows how the devices hold the user's inputs.
  static bool IsAlwaysWhole(const Model& model, ValueId value) {
    return model.input(value) != nullptr && model.input(value)->kind != InputKind::kUser;
  }

  // The name under which segments get a side value.
  std::string SideName(const Demand& demand) {
    if (IsAlwaysWhole(model_, demand.value) && demand.placement == whole_) return InputName(demand);
    const auto [found, is_new] = side_names_.try_emplace(demand);
    if (is_new) {
      found->second = namer_.Unique(model_.graph.value_names[demand.value]);
      sides_.demands.push_back(demand);
      sides_.names.push_back(found->second);
    }
    return found->second;
  }

  void AddBatchPrologue(const Orders& orders) {
    Prologue prologue =
        LowerBatchPrologue(batch_, layout_.mesh, model_.micro_batches(), orders.demands);
    program_.prologue = {.graph = AddGraph(std::move(prologue.graph)), .outputs = orders.names};
    for (const auto& [value, placement] : prologue.inputs) {
      const std::string& name = program_.prologue.inputs.emplace_back(batch_names_.at(value));
      if (placement == whole_) continue;
      std::ranges::find(program_.inputs, name, &ProgramInput::name)->placement = placement;
    }
  }

  Segment StagePrologue(const Orders& orders) {
    Prologue prologue = LowerStagePrologue(model_, layout_.mesh, orders.demands);
    Segment segment{.graph = AddGraph(std::move(prologue.graph)), .outputs = orders.names};
    for (const Demand& input : prologue.inputs) segment.inputs.push_back(InputName(input));
    return segment;
  }

  void AddStage(int begin, int end) {
    Stage stage{.begin = static_cast<int>(program_.segments.size())};
    std::set<ValueId> tied;
    std::vector<NodeId> nodes;
    defers_ = absl::c_any_of(
        program_.schedule.actions[program_.MeshOf(static_cast<int>(program_.stages.size()))],
        [](const Action& x) { return x.kind == Action::kBackwardWeights; });
    for (int index = begin; index < end; ++index) {
      const Partition::Segment& segment = model_.partition.segments[index];
      nodes.insert(nodes.end(), segment.nodes.begin(), segment.nodes.end());
      if (index + 1 == end || !layout_.joined.contains(index + 1))
        AddSegments(std::exchange(nodes, {}));
      for (ValueId parameter : segment.parameters) {
        if (model_.partition.tied[parameter]) tied.insert(parameter);
      }
    }
    stage.end = static_cast<int>(program_.segments.size());
    stage.shared_groups = AddGroups({tied.begin(), tied.end()});
    for (ValueId output : model_.graph.outputs) {
      if (end < model_.partition.segments.size() || model_.partition.searched[output]) continue;
      names_[output] = SideName({output, whole_});
    }
    if (model_.part) {
      stage.prologue = StagePrologue(std::exchange(sides_, {}));
      side_names_.clear();
    }
    program_.stages.push_back(std::move(stage));
  }

  void AddSegments(const std::vector<NodeId>& nodes) {
    for (auto first = nodes.begin(); first != nodes.end();) {
      const auto border = borders_.upper_bound(*first);
      const auto next =
          border == borders_.end() ? nodes.end() : std::ranges::lower_bound(nodes, *border);
      AddSegment({std::exchange(first, next), next});
    }
  }

  void AddRegions() {
    const auto first = [](const Segment& segment) { return segment.origins.front(); };
    program_.regions = layout_.checkpoints.regions;
    for (Region& region : program_.regions) {
      program_.overlaps_offload |= region.offload && layout_.overlaps_offload;
      for (int* border : {&region.begin, &region.end}) {
        *border = static_cast<int>(std::ranges::lower_bound(program_.segments, *border, {}, first) -
                                   program_.segments.begin());
      }
    }
  }

  void AddSegment(std::span<const NodeId> nodes) {
    auto [graph, inputs, sides, outputs, origins] = segments_.Lower(nodes);
    Segment segment;
    for (ValueId value : inputs) segment.inputs.push_back(names_.at(value));
    for (const Demand& side : sides) segment.inputs.push_back(SideName(side));
    for (ValueId value : outputs)
      segment.outputs.push_back(names_[value] = namer_.Unique(model_.graph.value_names[value]));
    for (NodeId id = 0; id < origins.size(); ++id) {
      const auto [origin, is_own] = origins[id];
      segment.origins.push_back(origin);
      if (!is_own) continue;
      if (defers_ && CanDefer(model_.graph.nodes[origin], *graph, id))
        segment.deferred.push_back(id);
      if (absl::c_binary_search(layout_.checkpoints.keep, origin) && !graph->nodes[id].body)
        segment.keep.push_back(id);
    }
    const auto [index, is_new] = lowered_index_.try_emplace(graph.get());
    if (is_new) index->second = AddGraph(*graph);
    segment.graph = index->second;

    std::erase_if(inputs, [&](ValueId value) {
      return !model_.input(value) || model_.partition.tied[value];
    });
    segment.groups = AddGroups(inputs);
    program_.segments.push_back(std::move(segment));
  }

  // Whether one of the nodes that stand for `global` is a linear layer whose weight's gradient can
  // be computed later from an activation, and would wait for the step's last reduction anyway.
  bool CanDefer(const Node& global, const Graph& local, NodeId id) const {
    const Node& node = local.nodes[id];
    if (global.op != "aten.linear" || node.op != global.op) return false;
    if (node.no_grad || node.autocast || node.rule) return false;
    const ValueId input = global.Operands()[0], weight = global.Operands()[1];
    const auto is_read = [&](const Input& each) { return each.value == node.Operands()[1]; };
    const auto is_viewed = [&](const Input& each) {
      return model_.storage(each.value) == model_.storage(input);
    };
    return model_.input(weight) && model_.requires_grad(weight) && model_.requires_grad(input) &&
           model_.type(weight).rank() == 2 && model_.type(input).rank() > 1 &&
           !model_.partition.tied[weight] && !layout_.storage.at(weight).reduces_each &&
           absl::c_any_of(local.inputs, is_read) && absl::c_none_of(model_.graph.inputs, is_viewed);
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
    std::map<std::tuple<Storage, std::string_view, std::string_view>, int> index;
    std::map<int, int64_t> bytes;
    std::vector<int> groups;
    for (ValueId parameter : parameters) {
      const Storage& storage = layout_.storage.at(parameter);
      if (!storage.needs_group()) continue;
      const TensorType type =
          LocalType(model_.type(parameter), layout_.shared.at(parameter), layout_.mesh);
      const Input& input = *model_.input(parameter);
      const DType stored = input.stored();
      const auto [group, is_new] =
          index.try_emplace({storage, stored.name(), type.dtype.name()}, program_.groups.size());
      if (is_new) {
        ParameterGroup& added = program_.groups.emplace_back(ParameterGroup{.storage = storage});
        if (stored != type.dtype) added.compute_dtype = type.dtype;
        if (model_.precision && type.dtype == model_.precision->compute)
          added.reduce_dtype = model_.precision->reduce;
        groups.push_back(group->second);
      }
      program_.groups[group->second].parameters.push_back(parameter_index_.at(parameter));
      bytes[group->second] += type.bytes();
    }
    std::ranges::stable_sort(groups, std::greater(), [&](int group) { return bytes.at(group); });
    return groups;
  }

  const Model& model_;
  const Model& batch_;  // The model of the whole batch.
  const Layout& layout_;
  std::set<NodeId> borders_;  // Of regions.
  const Placement whole_ = Placement(layout_.mesh.size());
  Program program_;
  bool defers_ = false;  // The schedule splits the backward of the stage that is being added.
  Namer namer_;
  std::map<ValueId, std::string> names_;  // Of parameters, and of the outputs of segments.
  std::map<Demand, std::string> side_names_, source_names_;
  Orders sides_;                                // What the segments read.
  Orders sources_;                              // What micro-batches take from the whole batch.
  std::map<ValueId, std::string> batch_names_;  // Of its inputs.
  absl::flat_hash_map<ValueId, int> parameter_index_;
  absl::flat_hash_map<std::string, int> graph_index_;
  SegmentCache segments_{model_, layout_};
  absl::flat_hash_map<const Graph*, int> lowered_index_;  // Of the cache's graphs.
};

}  // namespace

Program Lower(const Model& model, const Layout& layout) { return Lowering(model, layout).Run(); }

}  // namespace meshplan

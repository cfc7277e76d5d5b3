#include "core/planner/constraints/axis_roles.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <ranges>

#include "absl/algorithm/container.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

constexpr int kSequenceDim = 1;  // Of what passes from layer to layer.

template <typename Option, typename Predicate>
void Prefer(std::vector<Option>& options, const Predicate& is_wanted) {
  if (absl::c_any_of(options, is_wanted)) std::erase_if(options, std::not_fn(is_wanted));
}

// The first segment reads it, or the last.
bool IsOutsideLayers(const Model& model, ValueId parameter) {
  const auto& segments = model.partition.segments;
  return absl::c_any_of(model.readers[parameter], [&](NodeId reader) {
    return reader <= segments.front().nodes.back() || reader >= segments.back().nodes.front();
  });
}

}  // namespace

AxisRoles::AxisRoles(const StandardLayout& layout, const Model& model, const Rows& rows,
                     int devices_per_node)
    : layout_(layout),
      model_(&model),
      rows_(&rows),
      axes_(AxesFor(layout, model, devices_per_node)),
      crosses_(model.graph.value_names.size()),
      between_(model.graph.nodes.size()) {
  for (const Partition::Segment& segment : model.partition.segments) {
    if (segment.input) crosses_[*segment.input] = true;
    const auto reads_matrix = [&](NodeId id) {
      return absl::c_any_of(model.graph.nodes[id].Operands(), [&](ValueId value) {
        return model.partition.searched[value] && !model.reads_batch[value] &&
               model.type(value).rank() >= 2;
      });
    };
    for (NodeId id : segment.nodes | std::views::take_while(std::not_fn(reads_matrix)))
      between_[id] = true;
    if (&segment == &model.partition.segments.back()) continue;  // The loss may split the classes.
    for (NodeId id :
         segment.nodes | std::views::reverse | std::views::take_while(std::not_fn(reads_matrix)))
      between_[id] = true;
  }
}

std::vector<AxisRoles::Axis> AxisRoles::AxesFor(const StandardLayout& layout, const Model& model,
                                                int devices_per_node) {
  const int of_tensors = TensorRanksOfExperts(layout), of_data = layout.ep / of_tensors;
  const Role host = layout.fsdp % of_data == 0 ? kShardedData
                    : layout.dp % of_data == 0 ? kData
                                               : kContext;
  // Where tokens are better gathered between nodes, the nodes get an axis of their own.
  const int spread = of_data * layout.tp * (host == kContext ? 1 : layout.cp);
  int nodes = spread % devices_per_node == 0 ? spread / devices_per_node : 1;
  if (layout.kernels.deep_ep || of_data % nodes != 0 ||
      !IsGatheringCheaper(nodes, ChoiceCount(model)))
    nodes = 1;
  std::vector<Axis> axes;
  for (const Axis& axis : {Axis{kData, layout.dp},
                           {kShardedData, layout.fsdp},
                           {kContext, layout.cp},
                           {kTensor, layout.tp}}) {
    const int dealing = axis.role == kTensor ? of_tensors : axis.role == host ? of_data : 1;
    const int outer = axis.role == host ? nodes : 1;
    axes.push_back({axis.role, axis.size / dealing});
    for (int size : {outer, dealing / outer})
      axes.push_back({axis.role, size, /*deals_experts=*/true});
  }
  std::erase_if(axes, [](const Axis& axis) { return axis.size == 1; });
  return axes;
}

int AxisRoles::TensorRanksOfExperts(const StandardLayout& layout) {
  if (layout.expert_tp > 0 && layout.ep > 1) return layout.tp / layout.expert_tp;
  return layout.ep / std::max({std::gcd(layout.ep, layout.fsdp), std::gcd(layout.ep, layout.dp),
                               std::gcd(layout.ep, layout.cp)});
}

Mesh AxisRoles::MeshOf(const StandardLayout& layout, const Model& model, int devices_per_node) {
  Mesh mesh;
  for (const Axis& axis : AxesFor(layout, model, devices_per_node)) mesh.push_back(axis.size);
  return mesh.empty() ? Mesh{1} : mesh;
}

bool AxisRoles::Suits(ValueId value, int axis, const AxisPlacement& placement) const {
  const Role role = axes_[axis].role;
  const bool is_split = placement.kind == AxisPlacement::kShard;
  if (model_->of_experts[value]) {
    const bool is_dealt = is_split && placement.split.dim == 0;
    if (is_dealt || axes_[axis].deals_experts) return is_dealt && axes_[axis].deals_experts;
  }
  if (model_->input(value)) {  // Tensor parallelism splits matrices, and may split their biases.
    if (role != kTensor) return placement.kind == AxisPlacement::kBroadcast;
    return is_split || model_->type(value).rank() < 2;
  }
  const bool splits_rows = is_split && rows_->Splits(value, placement.split);
  if (role == kData || role == kShardedData)
    return rows_->of_value[value].empty() ? !is_split : splits_rows;
  return !splits_rows;
}

// Within tensor parallelism, only the gradient of a norm over a split sequence is summed.
Storage AxisRoles::StorageOf(ValueId parameter, const Placement& placement) const {
  const bool accumulates = model_->micro_batches() > 1;
  const bool shards = layout_.zero > 0 || layout_.fsdp > 1;
  Storage storage;
  for (int axis : AxesOf(placement, AxisPlacement::kBroadcast)) {
    const Role role = axes_[axis].role;
    const bool is_sharded = role == kData ? layout_.zero > 0 : role != kTensor && shards;
    (is_sharded ? storage.shard_axes : storage.replicate_axes).push_back(axis);
  }
  const bool is_full = gathers_each_layer();
  if (storage.shard_axes.empty()) {
    storage.gather = accumulates ? Gather::kPerStep : Gather::kPerPass;
    return storage;
  }
  if (!is_full || model_->partition.tied[parameter]) {
    storage.gather = accumulates ? Gather::kPerStep : Gather::kPerMicroBatch;
  } else if (layout_.pp == 1 && IsOutsideLayers(*model_, parameter)) {
    storage.gather = Gather::kPerMicroBatch;  // As the root unit of FSDP keeps them.
  }
  storage.reduces_each = accumulates && (is_full || layout_.zero == 2);
  return storage;
}

void AxisRoles::NarrowParameter(ValueId parameter, std::vector<ParameterOption>& options) const {
  const bool is_tied = model_->partition.tied[parameter];
  for (int axis = 0; axis < axes_.size(); ++axis) {
    Prefer(options, [&](const ParameterOption& option) {
      const AxisPlacement& placement = option.placement[axis];
      return Suits(parameter, axis, placement) && (!is_tied || placement.split.dim <= 0);
    });
  }
  if (is_tied && !options.empty()) {
    Prefer(options, [first = options.front().placement](const ParameterOption& option) {
      return option.placement == first;
    });
  }
  Prefer(options, [&](const ParameterOption& option) {
    Storage wanted = StorageOf(parameter, option.placement);
    wanted.shard_dim = option.storage.shard_dim;
    return option.storage == wanted;
  });
}

void AxisRoles::NarrowValue(ValueId value, std::vector<Placement>& placements) const {
  for (int axis = 0; axis < axes_.size(); ++axis) {
    Prefer(placements,
           [&](const Placement& placement) { return Suits(value, axis, placement[axis]); });
    if (!crosses_[value] || (axes_[axis].role != kContext && axes_[axis].role != kTensor)) continue;
    const bool splits_sequence = axes_[axis].role == kContext || layout_.sequence_parallel;
    Prefer(placements, [&](const Placement& placement) {
      const auto& [kind, split] = placement[axis];
      return splits_sequence ? kind == AxisPlacement::kShard && split.dim == kSequenceDim
                             : kind == AxisPlacement::kReplicate;
    });
  }
}

void AxisRoles::NarrowNode(NodeId id, std::vector<Strategy>& strategies) const {
  const Node& node = model_->graph.nodes[id];
  const std::vector<ValueId> operands = node.Operands();
  for (int axis = 0; axis < axes_.size(); ++axis) {
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!model_->partition.searched[operands[i]]) continue;
      Prefer(strategies, [&](const Strategy& strategy) {
        return Suits(operands[i], axis, strategy.operands[i][axis]);
      });
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      Prefer(strategies, [&](const Strategy& strategy) {
        return Suits(node.outputs[i], axis, strategy.outputs[i][axis]);
      });
    }
    if (axes_[axis].role == kTensor && !layout_.sequence_parallel && between_[id]) {
      Prefer(strategies, [&](const Strategy& strategy) {
        return !absl::c_linear_search(strategy.split_axes, axis);
      });
    }
  }
}

}  // namespace meshplan

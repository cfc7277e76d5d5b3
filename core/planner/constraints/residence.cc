#include "core/planner/constraints/residence.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/algorithm/container.h"
#include "core/base/status.h"

namespace meshplan {
namespace {

constexpr int64_t kMaxStoredBytes = int64_t{1} << 40;  // So that no sum of them overflows.

template <typename Indices>
bool AreIndices(const Indices& indices, int count) {
  return std::ranges::adjacent_find(indices, std::greater_equal()) == indices.end() &&
         absl::c_all_of(indices, [&](int index) { return index >= 0 && index < count; });
}

absl::Status ValidateParameter(const ResidentParameter& parameter, const Mesh& mesh, int meshes) {
  const auto axes = static_cast<int>(mesh.size());
  if (parameter.splits.size() != axes)
    return Invalid("placement needs an entry for each mesh axis");
  if (!AreIndices(parameter.shard_axes, axes) || !AreIndices(parameter.replicate_axes, axes)) {
    return Invalid("shard_axes and replicate_axes must be axes of the mesh, in order");
  }
  if (parameter.meshes.empty() || !AreIndices(parameter.meshes, meshes)) {
    return Invalid("meshes must be some of the pipeline's ", meshes, ", in order");
  }
  if (parameter.stored_bytes < 0 || parameter.stored_bytes > kMaxStoredBytes) {
    return Invalid("stored_bytes is ", parameter.stored_bytes, ", but must be from 0 to 2^40");
  }
  for (int axis = 0; axis < axes; ++axis) {
    const auto uses = absl::c_count(parameter.shard_axes, axis) +
                      absl::c_count(parameter.replicate_axes, axis) +
                      parameter.splits[axis].has_value();
    if (uses > (mesh[axis] > 1)) return Invalid("axis ", axis, " is used twice, or has size 1");
  }
  return absl::OkStatus();
}

absl::StatusOr<ParameterOption> OptionOf(const ResidentParameter& parameter, const Shape& shape,
                                         const Mesh& mesh) {
  ParameterOption option{Placement(mesh.size()), {parameter.shard_axes, parameter.replicate_axes}};
  for (const Axes& axes : {parameter.shard_axes, parameter.replicate_axes}) {
    for (int axis : axes) option.placement[axis] = {AxisPlacement::kBroadcast};
  }
  std::map<int, int64_t> dims;  // With the blocks that a split inside the earlier ones would have.
  for (int axis = 0; axis < mesh.size(); ++axis) {
    const std::optional<Split>& split = parameter.splits[axis];
    if (!split) continue;
    int64_t& inside = dims.try_emplace(split->dim, split->blocks).first->second;
    if (split->dim < 0 || split->dim >= shape.size() || split->blocks != inside ||
        split->blocks < 1 || shape[split->dim] % split->blocks != 0 ||
        shape[split->dim] / split->blocks % mesh[axis] != 0) {
      return Invalid("its split on axis ", axis, " does not fit its shape");
    }
    option.placement[axis] = {AxisPlacement::kShard, *split};
    inside *= mesh[axis];
  }
  option.storage.on_host = parameter.on_host;
  if (parameter.on_host && !option.storage.replicate_axes.empty())
    return Invalid("it is on the host, and so cannot have replicate_axes");
  const int dim = option.storage.shard_dim = parameter.shard_dim;
  const int64_t shards = GroupSize(mesh, parameter.shard_axes);
  if (dim != 0 && (dim < 0 || dim >= shape.size() || dims.contains(dim) || shards == 1 ||
                   shape[dim] % shards)) {
    return Invalid("its shard_dim does not fit its shape");
  }
  return option;
}

// A segment stays in the stage of the one before for as long as that stage's mesh has its
// parameters, and enough segments are left for the later stages.
absl::StatusOr<std::vector<int>> CutsOf(const Residence& residence, const Model& model) {
  const std::vector<int>& starts = model.partition.stage_starts;
  const int stages = residence.meshes * residence.interleave;
  std::vector<int> cuts;
  const auto lacking = [&](int start) -> std::string_view {
    for (ValueId value : model.partition.ParametersFrom(start)) {
      const auto found = residence.parameters.find(model.graph.value_names[value]);
      if (found != residence.parameters.end() &&
          !absl::c_linear_search(
              found->second.meshes,
              MeshOfStage(static_cast<int>(cuts.size()), residence.meshes, residence.folds))) {
        return found->first;
      }
    }
    return "";
  };
  if (starts.size() < stages)
    return Invalid("residence: the model has too few layers for its stages");
  for (int index = 0; index < starts.size(); ++index) {
    const int later_stages = stages - 1 - static_cast<int>(cuts.size());
    const bool must_cut = later_stages == starts.size() - index;
    if (index > 0 && later_stages > 0 && (must_cut || !lacking(index).empty())) {
      cuts.push_back(starts[index]);
    }
    if (const std::string_view name = lacking(index); !name.empty()) {
      return Invalid("the model reads ", Quoted(name), " in a stage of the pipeline that lacks it");
    }
  }
  return cuts;
}

}  // namespace

absl::Status ValidateResidence(const PlanOptions& options) {
  const auto& [meshes, interleave, parameters, has_new_autocast, folds] = *options.residence;
  if (options.mesh.empty() || !options.pins.empty()) {
    return Invalid("residence needs mesh, and pins must be left out");
  }
  if (meshes < 1 || interleave < 1 || interleave > (meshes == 1 ? 1 : 1024) ||
      options.cluster.devices() < meshes) {
    return Invalid("residence: no pipeline on this cluster has ", meshes, " meshes with ",
                   interleave, " stages each");
  }
  if (meshes > 1 && options.first_schedule().folds != folds)
    return Invalid("residence: the schedule gives the stages to other meshes");
  for (const auto& [name, parameter] : parameters) {
    RETURN_IF_ERROR(ValidateParameter(parameter, options.mesh, meshes), "residence: parameter ",
                    Quoted(name), ": ");
  }
  return absl::OkStatus();
}

absl::Status PinResidence(const PlanOptions& options, const Model& model, Pins& pins) {
  const Residence& residence = *options.residence;
  std::set<std::string_view> present, trained;
  for (const Input& input : model.graph.inputs) {
    const std::string& name = model.graph.value_names[input.value];
    const auto found = residence.parameters.find(name);
    if (input.kind != InputKind::kParameter || found == residence.parameters.end()) continue;
    ASSIGN_OR_RETURN(pins.parameters[input.value].resident,
                     OptionOf(found->second, input.type.shape, options.mesh),
                     "residence: parameter ", Quoted(name), ": ");
    pins.parameters[input.value].on_host = found->second.on_host;
    present.insert(name);
    if (input.requires_grad && !model.readers[input.value].empty()) trained.insert(name);
  }
  pins.sums_under_autocast = !residence.has_new_autocast;
  pins.idle_bytes.resize(residence.meshes);
  for (const auto& [name, parameter] : residence.parameters) {
    if (parameter.on_host) continue;
    const bool has_idle_state = parameter.was_trained && !trained.contains(name);
    int64_t bytes = present.contains(name) ? 0 : parameter.stored_bytes;
    if (has_idle_state) {  // Its shape is unknown, and no other has more state than a vector.
      const int64_t elements = parameter.stored_bytes / parameter.dtype.bytes();
      bytes += options.optimizer
                   .update({parameter.dtype, elements, {elements}}, options.cluster.device.type)
                   .state_bytes();
    }
    for (int mesh : parameter.meshes) pins.idle_bytes[mesh] += bytes;
  }
  ASSIGN_OR_RETURN(pins.cuts, CutsOf(residence, model));
  return absl::OkStatus();
}

}  // namespace meshplan

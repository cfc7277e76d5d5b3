#include "core/planner/space/parameter_options.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/sharding/strategy.h"

namespace meshplan {
namespace {

// DTensor can describe neither two axes of one dimension in any order, nor FSDP2's shards of split
// rows together with a split in blocks. With `may_nest`, several axes may split the rows, each
// inside the parts of the one before.
bool CanRun(const Input& input, const ParameterOption& option, const Mesh& mesh, bool may_nest) {
  const auto& [placement, storage] = option;
  Shape parts(input.type.rank(), 1);
  bool has_blocks = false, has_blocks_of_rows = false;
  for (int axis : AxesOf(placement, AxisPlacement::kShard)) {
    const auto [dim, blocks] = placement[axis].split;
    if (parts[dim] > 1 && (!may_nest || dim > 0 || has_blocks_of_rows || blocks != parts[dim]))
      return false;
    has_blocks |= blocks != parts[dim];
    has_blocks_of_rows |= dim == 0 && blocks != parts[dim];
    parts[dim] *= mesh[axis];
  }
  return !has_blocks || parts[0] == 1 || storage.shard_axes.empty() || storage.shard_dim > 0;
}

// With more shards than a stack has matrices, as experts often are, most devices would store and
// send only padding. Then each matrix is sharded, if it can be evenly.
int ShardDim(const TensorType& type, const ParameterOption& option, const Mesh& mesh) {
  const Shape local = LocalType(type, option.placement, mesh).shape;
  const int64_t shards = GroupSize(mesh, option.storage.shard_axes);
  if (type.rank() != 3 || local[0] >= shards) return 0;
  for (int dim : {1, 2}) {
    if (local[dim] == type.shape[dim] && local[dim] % shards == 0) return dim;
  }
  return 0;
}

// The axes of more than one device along which a parameter has neither a split nor a group.
int LooseAxes(const Placement& placement, const Mesh& mesh) {
  return absl::c_count_if(AxesOf(placement, AxisPlacement::kReplicate),
                          [&](int axis) { return mesh[axis] > 1; });
}

bool Obeys(const ParameterPin& pin, const ParameterOption& option, const Mesh& mesh) {
  const auto& [placement, storage] = option;
  if (!pin.Allows(placement)) return false;
  if (!pin.sharded) return true;
  if (*pin.sharded) return storage.replicate_axes.empty() && LooseAxes(placement, mesh) == 0;
  return storage.shard_axes.empty() &&
         (!pin.split_dims.empty() || AxesOf(placement, AxisPlacement::kShard).empty());
}

bool SuitsTied(bool is_pinned, const Placement& placement, const Mesh& mesh) {
  const auto is_plain = [&](int axis) { return is_pinned && placement[axis].split.blocks == 1; };
  return LooseAxes(placement, mesh) == 0 &&
         absl::c_all_of(AxesOf(placement, AxisPlacement::kShard), is_plain);
}

// Without replicas, which would only multiply the host's memory and work.
void AddHostStorages(const Axes& axes, int micro_batches, bool is_pipelined,
                     std::vector<Storage>& storages) {
  std::vector<Storage> own = Storages(axes, micro_batches, is_pipelined, /*is_cast=*/true);
  // A segment's copy would be saved for each micro-batch in flight.
  if (axes.empty() && is_pipelined) own = {{.gather = Gather::kPerStep}};
  for (Storage& storage : own) {
    storage.on_host = true;
    if (storage.replicate_axes.empty()) storages.push_back(storage);
  }
}

}  // namespace

// Every way to deal the axes out to sharding and replication. Those that save messages come first.
std::vector<Storage> Storages(const Axes& axes, int micro_batches, bool is_pipelined,
                              bool is_cast) {
  using enum Gather;
  const bool accumulates = micro_batches > 1;
  std::vector<Storage> storages;
  if (axes.empty()) {
    storages.emplace_back();
    if (accumulates && is_cast) storages.emplace_back().gather = kPerStep;
    return storages;
  }
  for (int mask = 0; mask < 1 << axes.size(); ++mask) {
    Axes sharded, replicated;
    for (size_t i = 0; i < axes.size(); ++i)
      (mask >> i & 1 ? sharded : replicated).push_back(axes[i]);
    const auto add = [&](Gather gather, bool reduces_each) {
      storages.push_back({sharded, replicated, gather, reduces_each});
    };
    if (accumulates) add(kPerStep, false);
    if (accumulates && mask == 0) continue;
    if (accumulates) add(kPerStep, true);
    // In a pipeline, other micro-batches run between one's forward and its backward.
    if (mask != 0 && !(is_pipelined && accumulates)) add(kPerMicroBatch, accumulates);
    add(kPerPass, accumulates);
  }
  return storages;
}

absl::StatusOr<std::vector<ParameterOption>> ParameterOptions(const Model& model, ValueId parameter,
                                                              const Pins& pins, Optimizer optimizer,
                                                              const Timing& timing) {
  const Input& input = *model.input(parameter);
  const ParameterPin& pin = pins.parameters[parameter];
  const Mesh& mesh = timing.mesh();
  // FSDP2 takes no tensor without rows.
  if (input.type.rank() == 0 || input.type.elements() == 0) {
    return std::vector{ParameterOption{Placement(mesh.size())}};
  }
  if (pin.on_host == true && input.requires_grad && !optimizer.is_elementwise) {
    return Invalid(pin.source, " stores ", Quoted(model.graph.value_names[parameter]),
                   " on the host, where ", optimizer.name, " cannot update it");
  }
  const bool is_tied = model.partition.tied[parameter];
  const bool is_pipelined = DevicesOf(mesh) < timing.cluster().devices();
  const bool is_cast = input.stored() != input.type.dtype;
  const bool may_nest = model.of_experts[parameter] || pin.resident;
  std::vector<ParameterOption> options;
  for (const Placement& placement :
       pin.resident ? std::vector{pin.resident->placement}
                    : Placements(input.type.shape, model.value_blocks[parameter], mesh)) {
    const Axes summed = AxesOf(placement, AxisPlacement::kBroadcast);
    std::vector<Storage> storages;
    if (pin.on_host != true)
      storages = Storages(summed, model.micro_batches(), is_pipelined, is_cast);
    // Meshes sum the gradients of a tied parameter on their devices.
    if (!(is_tied && is_pipelined) && pin.on_host.value_or(LooseAxes(placement, mesh) == 0))
      AddHostStorages(summed, model.micro_batches(), is_pipelined, storages);
    for (const Storage& storage : storages) {
      ParameterOption option{placement, storage};
      option.storage.shard_dim =
          pin.resident ? pin.resident->storage.shard_dim : ShardDim(input.type, option, mesh);
      const bool is_allowed =
          pin.resident ? storage.shard_axes == pin.resident->storage.shard_axes
                       : Obeys(pin, option, mesh) &&
                             (!is_tied || storage.is_fetched() ||
                              SuitsTied(pins.roles || !pin.split_dims.empty(), placement, mesh));
      // A tied parameter stays gathered around all its readers.
      const bool stays = !is_tied || storage.holds() || storage.shard_axes.empty();
      if (is_allowed && stays && CanRun(input, option, mesh, may_nest)) options.push_back(option);
    }
  }
  if (pins.roles) pins.roles->NarrowParameter(parameter, options);
  if (!options.empty()) return options;
  return Invalid(pin.source, " cannot hold for parameter ",
                 Quoted(model.graph.value_names[parameter]), " of shape [",
                 absl::StrJoin(input.type.shape, ", "), "] on mesh ", absl::StrJoin(mesh, "x"),
                 ": a dimension takes one axis, which must divide it");
}

}  // namespace meshplan

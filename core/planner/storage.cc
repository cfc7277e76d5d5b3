#include "core/planner/storage.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "core/graph/status.h"
#include "core/sharding/strategy.h"

namespace meshplan {
namespace {

// Every way to deal the axes out to sharding and replication. Held parameters come first, since
// they save a gather.
std::vector<Storage> Storages(const Axes& axes) {
  std::vector<Storage> storages;
  for (int mask = 0; mask < 1 << axes.size(); ++mask) {
    Storage storage;
    for (size_t i = 0; i < axes.size(); ++i) {
      (mask >> i & 1 ? storage.shard_axes : storage.replicate_axes).push_back(axes[i]);
    }
    if (mask != 0)
      storages.push_back({storage.shard_axes, storage.replicate_axes, Gather::kPerMicroBatch});
    storages.push_back(storage);
  }
  return storages;
}

// DTensor can describe neither two axes of one dimension in any order, nor FSDP2's shards of split
// rows together with a split in blocks.
bool CanRun(const Input& input, const ParameterOption& option) {
  const auto& [placement, storage] = option;
  std::vector<bool> is_split(input.type.rank());
  bool has_blocks = false;
  for (int axis : AxesOf(placement, AxisPlacement::kShard)) {
    const Split& split = placement[axis].split;
    if (is_split[split.dim]) return false;
    is_split[split.dim] = true;
    has_blocks |= split.blocks > 1;
  }
  return !has_blocks || !is_split[0] || storage.shard_axes.empty();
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

bool SuitsTied(const ParameterPin& pin, const ParameterOption& option, const Mesh& mesh) {
  const auto& [placement, storage] = option;
  const auto is_plain = [&](int axis) {
    return !pin.split_dims.empty() && placement[axis].split.blocks == 1;
  };
  return LooseAxes(placement, mesh) == 0 && (storage.holds() || storage.shard_axes.empty()) &&
         absl::c_all_of(AxesOf(placement, AxisPlacement::kShard), is_plain);
}

struct Sizes {
  double used = 0;     // On one device, while a segment runs.
  double stored = 0;   // On the device with the largest shard.
  double message = 0;  // All shards, padded to that one.
};

Sizes SizesOf(const Input& input, const ParameterOption& option, const Mesh& mesh) {
  TensorType type = LocalType(input.type, option.placement, mesh);
  const double used = type.bytes();
  const int64_t shards = GroupSize(mesh, option.storage.shard_axes);
  if (shards > 1) type.shape[0] = (type.shape[0] + shards - 1) / shards;
  return {used, 1.0 * type.bytes(), 1.0 * type.bytes() * shards};
}

// In multiples of the parameter's size.
struct OptimizerShape {
  double state = 0;
  double temporaries = 0;  // On GPUs, where each kernel of the step takes all parameters at once.
  double moved = 0;        // Read and written by the step.
};

OptimizerShape ShapeOf(Optimizer optimizer) {
  switch (optimizer) {
    case Optimizer::kAdamW:
      return {.state = 2, .temporaries = 1, .moved = 20};
    case Optimizer::kSgd:
      return {.moved = 3};
    case Optimizer::kNone:
      break;
  }
  return {};
}

}  // namespace

absl::StatusOr<std::vector<ParameterOption>> ParameterOptions(const Model& model, ValueId parameter,
                                                              const ParameterPin& pin,
                                                              const Mesh& mesh) {
  const Input& input = *model.input(parameter);
  // FSDP2 takes no tensor without rows.
  if (input.type.rank() == 0 || input.type.elements() == 0) {
    return std::vector{ParameterOption{Placement(mesh.size())}};
  }
  std::vector<ParameterOption> options;
  for (const Placement& placement :
       Placements(input.type.shape, model.value_blocks[parameter], mesh)) {
    for (const Storage& storage : Storages(AxesOf(placement, AxisPlacement::kBroadcast))) {
      const ParameterOption option{placement, storage};
      if (CanRun(input, option) && Obeys(pin, option, mesh) &&
          (!model.partition.tied[parameter] || SuitsTied(pin, option, mesh))) {
        options.push_back(option);
      }
    }
  }
  if (!options.empty()) return options;
  return Invalid(pin.source, " cannot hold for parameter ",
                 Quoted(model.graph.value_names[parameter]), " of shape [",
                 absl::StrJoin(input.type.shape, ", "), "] on mesh ", absl::StrJoin(mesh, "x"),
                 ": a dimension takes one axis, which must divide it");
}

ParameterTime TimeParameter(const Input& input, const ParameterOption& option, double latency_share,
                            const Timing& timing) {
  const Storage& storage = option.storage;
  const Sizes bytes = SizesOf(input, option, timing.mesh());
  const auto traffic = [&](CollectiveKind kind, const Axes& axes, double size) {
    return timing.Seconds(kind, axes, size, latency_share);
  };
  ParameterTime time;
  time.forward_traffic = traffic(CollectiveKind::kAllGather, storage.shard_axes, bytes.message);
  if (!storage.holds()) time.backward_traffic = time.forward_traffic;
  if (storage.needs_group()) {
    const int passes = (storage.holds() ? 1 : 2) + input.requires_grad;
    time.copies = timing.MemorySeconds(2 * bytes.message * passes);
  }
  if (!storage.holds() && !storage.shard_axes.empty()) {
    time.regather = time.forward_traffic + timing.MemorySeconds(2 * bytes.message);
  }
  if (input.requires_grad) {
    time.reduce_traffic =
        traffic(CollectiveKind::kReduceScatter, storage.shard_axes, bytes.message) +
        traffic(CollectiveKind::kAllReduce, storage.replicate_axes, bytes.stored);
  }
  return time;
}

double UpdateSeconds(const Input& input, const ParameterOption& option, Optimizer optimizer,
                     const Timing& timing) {
  if (!input.requires_grad) return 0;
  return timing.MemorySeconds(ShapeOf(optimizer).moved *
                              SizesOf(input, option, timing.mesh()).stored);
}

Cost CostOfParameter(const Input& input, const ParameterOption& option, bool is_tied,
                     double latency_share, Optimizer optimizer, const Timing& timing) {
  const ParameterTime time = TimeParameter(input, option, latency_share, timing);
  const Sizes bytes = SizesOf(input, option, timing.mesh());
  const double trained = input.requires_grad ? bytes.stored : 0;
  const double used_gradient = input.requires_grad ? bytes.used : 0;
  const bool on_gpu = timing.device().type == DeviceType::kCuda;
  Cost cost{.seconds = time.copies + UpdateSeconds(input, option, optimizer, timing),
            .traffic_seconds = time.traffic(),
            .resident = bytes.stored + ShapeOf(optimizer).state * trained,
            .working = used_gradient,
            .gradient = trained,
            .update = on_gpu ? ShapeOf(optimizer).temporaries * trained : 0};
  if (!option.storage.needs_group()) return cost;
  (option.storage.holds() || is_tied ? cost.kept : cost.working) += bytes.used;
  cost.working += bytes.message;  // A neighbour's gather or reduction is under way.
  return cost;
}

}  // namespace meshplan

#include "core/planner/cost/parameter_costs.h"

#include <algorithm>

#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

// In elements.
struct Sizes {
  double used = 0;     // On one device, while a segment runs.
  double shard = 0;    // On the device with the largest one.
  double message = 0;  // All shards, padded to that one.
};

Sizes SizesOf(const ParameterUse& use, const ParameterOption& option, const Mesh& mesh) {
  const TensorType type = LocalType(use.type, option.placement, mesh);
  const int64_t shards = GroupSize(mesh, option.storage.shard_axes);
  const double shard = option.storage.ShardElements(type, mesh);
  return {1.0 * type.elements(), shard, shard * shards};
}

}  // namespace

ParameterUse UseOf(const Model& model, ValueId parameter) {
  const Input& input = *model.input(parameter);
  const bool is_mixed = model.precision && input.type.dtype == model.precision->compute;
  const auto may_narrow = [&](NodeId id) {
    return absl::c_linear_search(model.rules[id].implementations, kInFp8);
  };
  return {input.type,
          input.stored(),
          is_mixed ? model.precision->reduce : input.type.dtype,
          input.requires_grad,
          model.micro_batches(),
          input.is_hidden_matrix,
          model.starts_with_gradients,
          input.type.rank() == 2 && !model.partition.tied[parameter] &&
              absl::c_all_of(model.readers[parameter], may_narrow)};
}

ParameterTime::Part& ParameterTime::Part::operator+=(const Part& other) {
  forward_traffic += other.forward_traffic;
  backward_traffic += other.backward_traffic;
  reduce_traffic += other.reduce_traffic;
  forward_copies += other.forward_copies;
  backward_copies += other.backward_copies;
  return *this;
}

ParameterTime TimeParameter(const ParameterUse& use, const ParameterOption& option,
                            double latency_share, const Timing& timing) {
  using enum CollectiveKind;
  const Storage& storage = option.storage;
  const auto [used, shard, message] = SizesOf(use, option, timing.mesh());
  const double computed = use.type.dtype.bytes(), stored = use.stored.bytes(),
               reduced = use.reduced.bytes();
  const bool accumulates = use.is_trained && use.micro_batches > 1;
  ParameterTime time;
  if (!storage.needs_group()) {
    const double cast = stored == computed ? 0 : stored + computed;
    time.each.forward_copies = timing.MemorySeconds(used * cast);
    const double adding = accumulates ? 3 * used * stored : 0;
    time.each.backward_copies =
        timing.MemorySeconds(used * cast) +
        (storage.on_host ? timing.HostMemorySeconds(adding) : timing.MemorySeconds(adding));
    return time;
  }

  const double sent = message * use.GatheredItemBytes(storage);
  // FSDP2's copies with the host run on the streams of its collectives. A group without axes has
  // nothing to run beside them.
  const double copy = storage.on_host ? timing.HostCopySeconds(shard * stored) : 0;
  const double hidden_copy = storage.has_axes() ? copy : 0;
  const double gather =
      timing.Seconds(kAllGather, storage.shard_axes, sent, latency_share) + hidden_copy;
  // Shards of another dimension than the first take one more copy to be put in order.
  const double reorder = storage.shard_dim > 0 ? timing.MemorySeconds(2 * message * computed) : 0;
  const double unpack = timing.MemorySeconds(2 * sent) + reorder;
  ParameterTime::Part& gathering = storage.gather == Gather::kPerStep ? time.once : time.each;
  gathering.forward_traffic = gather;
  gathering.forward_copies = unpack + copy - hidden_copy;
  if (!storage.holds() && !storage.shard_axes.empty()) {
    gathering.backward_traffic = gather;
    gathering.backward_copies = unpack;
    time.regather = gather + unpack;
  }
  if (sent < message * computed)  // Its scale.
    time.once.forward_copies += timing.MemorySeconds(shard * stored);
  if (!use.is_trained) return time;

  ParameterTime::Part& reducing = storage.reduces_each ? time.each : time.once;
  reducing.reduce_traffic =
      timing.Seconds(kReduceScatter, storage.shard_axes, message * reduced, latency_share);
  reducing.backward_copies += timing.MemorySeconds(message * (computed + reduced)) + reorder;
  time.once.reduce_traffic +=
      timing.Seconds(kAllReduce, storage.replicate_axes, shard * reduced, latency_share);
  if (storage.on_host && accumulates && storage.reduces_each) {  // The host waits, and adds.
    time.each.backward_copies += copy + timing.HostMemorySeconds(3 * shard * stored);
    return time;
  }
  reducing.reduce_traffic += hidden_copy;
  reducing.backward_copies += copy - hidden_copy;
  if (accumulates) {
    time.each.backward_copies += timing.MemorySeconds(
        storage.reduces_each ? 3 * shard * stored : used * (computed + 2 * reduced));
  }
  return time;
}

TrainedShard ShardOf(const ParameterUse& use, const ParameterOption& option, const Mesh& mesh) {
  return {use.stored, static_cast<int64_t>(SizesOf(use, option, mesh).shard), use.type.shape,
          use.is_hidden_matrix};
}

double FetchSeconds(const ParameterUse& use, const ParameterOption& option, const Timing& timing) {
  return option.storage.is_fetched()
             ? timing.HostCopySeconds(ShardOf(use, option, timing.mesh()).bytes())
             : 0;
}

double UpdateSeconds(const ParameterUse& use, const ParameterOption& option, Optimizer optimizer,
                     const Timing& timing) {
  if (!use.is_trained) return 0;
  if (option.storage.on_host) {
    const TrainedShard shard = ShardOf(use, option, timing.mesh());
    return timing.HostMemorySeconds(optimizer.update(shard, DeviceType::kCpu).moved_bytes);
  }
  const Device& device = timing.device();
  const Update update = optimizer.update(ShardOf(use, option, timing.mesh()), device.type);
  double seconds = timing.MemorySeconds(update.moved_bytes) +
                   device.slowdown * timing.cluster().scales[ByWork::kProducts] * update.half_flop /
                       (device.half_flop_per_second * device.matmul_efficiency);
  if (update.gathered_bytes > 0) {
    Axes axes = option.storage.shard_axes;
    for (int axis : AxesOf(option.placement, AxisPlacement::kShard)) axes.push_back(axis);
    std::ranges::sort(axes);
    seconds += timing.Seconds(CollectiveKind::kAllGather, axes, update.gathered_bytes);
  }
  return seconds;
}

Cost CostOfParameter(const ParameterUse& use, const ParameterOption& option, bool is_tied,
                     double latency_share, Optimizer optimizer, const Timing& timing) {
  const Storage& storage = option.storage;
  const auto [each, once, regather] = TimeParameter(use, option, latency_share, timing);
  const auto [used, shard, message] = SizesOf(use, option, timing.mesh());
  // What the host stores only passes through the device.
  const double stored = shard * use.stored.bytes(), trained = use.is_trained ? stored : 0;
  const double on_device = storage.on_host ? 0 : 1;
  const double gathered = used * use.GatheredItemBytes(storage);
  const Update update =
      !use.is_trained ? Update()
                      : optimizer.update(ShardOf(use, option, timing.mesh()), timing.device().type);
  Cost cost{.seconds = use.micro_batches * each.copies() + once.copies() +
                       UpdateSeconds(use, option, optimizer, timing),
            .traffic_seconds = use.micro_batches * each.traffic() + once.traffic(),
            .resident = on_device * (stored + update.state_bytes()),
            .working = use.is_trained ? used * use.type.dtype.bytes() : 0,
            .gradient = on_device * trained,
            .update = update.is_foreach() ? on_device * update.temporary_bytes() : 0};
  if (storage.is_fetched()) {  // It comes to the device for a segment, and its gradient leaves.
    return {.seconds = cost.seconds,
            .traffic_seconds =
                use.micro_batches * (use.is_trained ? 2 : 1) * FetchSeconds(use, option, timing),
            .working =
                use.stored != use.type.dtype ? std::max(stored, trained + cost.working) : trained};
  }
  // Earlier micro-batches and steps have left theirs.
  const bool has_earlier = use.is_trained && use.micro_batches > 1;
  const bool waits_whole = has_earlier && storage.needs_group() && !storage.reduces_each;
  if (waits_whole) cost.resident += used * use.reduced.bytes();
  if (use.starts_with_gradient || (has_earlier && !waits_whole))
    cost.resident += on_device * trained;
  if (use.starts_with_gradient || has_earlier) cost.gradient = 0;
  if (!storage.needs_group()) {
    if (use.stored != use.type.dtype) cost.working += stored;  // The gradient's cast.
    return cost;
  }
  const bool holds = storage.holds() || storage.shard_axes.empty() || is_tied;
  (storage.gather == Gather::kPerStep ? cost.resident
   : holds                            ? cost.kept
                                      : cost.working) += gathered;
  // The last backward frees what has waited whole, before the update needs room.
  if (storage.gather == Gather::kPerStep) cost.update = std::max(cost.update - gathered, 0.0);
  // A neighbour's gather or reduction is under way.
  cost.working += message * (use.is_trained ? use.reduced : use.type.dtype).bytes();
  return cost;
}

}  // namespace meshplan

#include "core/planner/cost/host_time.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string_view>
#include <vector>

namespace meshplan {
namespace {

// In calls. docs/time.md says how they were measured.
constexpr double kFurtherLaunchCalls = 0.4;
constexpr double kCollectiveCalls = 10;
constexpr double kRecomputeFactor = 2.5;
constexpr double kKeptNodeCalls = 40;  // It runs under a dispatch mode, in Python.
constexpr double kOffloadCalls = 15;
constexpr double kStageCalls = 250;
constexpr double kDeferredCalls = 8;  // An autograd function in Python, or a call of the engine.
// FSDP2's hooks, for a unit and for each of its parameters.
constexpr double kUnitCalls = 15, kUnitParameterCalls = 3;
constexpr double kGatherCalls = 25, kGatherParameterCalls = 3;
constexpr double kReduceCalls = 30, kReduceParameterCalls = 4;
// For each parameter in each of the optimizer's foreach operators.
constexpr double kUpdateCalls = 0.3, kDistributedUpdateCalls = 1.2;
constexpr double kDistributedCalls = 8;  // For an operator on one DTensor.
constexpr double kCompiledCalls = 10;
constexpr double kNarrowingCalls = 2 * kCompiledCalls;  // Of a shard, with FSDP2's hooks around it.

double CallsOf(const Kernel& kernel) {
  if (kernel.is_compiled) return kCompiledCalls;
  if (kernel.is_convolution()) return kernel.is_backward ? 8 : 6;
  if (kernel.kind == Kernel::kAttention) return 6;
  if (kernel.kind == Kernel::kMatmul) return 2.5;
  const bool is_batch_norm = kernel.family == Kernel::Family::kBatchNorm ||
                             kernel.family == Kernel::Family::kChannelsLastBatchNorm;
  return is_batch_norm ? 4 : 1;
}

HostWork Launches(double count) { return {count, count}; }

// A launch ends when it is full of tensors or of blocks. A tensor may go on in the next.
double ForeachLaunches(absl::Span<const double> elements, int most_tensors) {
  constexpr double kBlockElements = 65536, kMostBlocks = 320;
  double launches = 0, blocks = 0;
  int tensors = 0;
  for (double count : elements) {
    blocks += std::ceil(count / kBlockElements);
    ++tensors;
    if (const double full = std::floor(blocks / kMostBlocks); full > 0) {
      launches += full;
      blocks -= full * kMostBlocks;
      tensors = blocks > 0 ? 1 : 0;
    }
    if (tensors < most_tensors) continue;
    ++launches;
    blocks = tensors = 0;
  }
  return launches + (blocks > 0 ? 1 : 0);
}

// Of a unit of FSDP2. One that shards nothing copies each parameter by itself.
HostWork Gathering(double members, bool is_cast, bool is_sharded) {
  if (!is_sharded) return Launches(is_cast ? 2 * members : members);
  return {kGatherCalls + kGatherParameterCalls * members, is_cast ? 5.0 : 4.0};
}

}  // namespace

HostWork& HostWork::operator+=(const HostWork& other) {
  calls += other.calls;
  launches += other.launches;
  return *this;
}

double HostWork::SecondsOn(const Device& device) const {
  return device.type == DeviceType::kCpu ? 0 : calls * device.host_call_seconds * device.slowdown;
}

HostWork HostWorkOf(const Kernel& kernel) {
  const double calls = CallsOf(kernel) + kFurtherLaunchCalls * (kernel.launches - 1);
  return HostWork{calls, 1.0 * kernel.launches} * kernel.runs;
}

HostWork HostWorkOf(const Work& work) {
  HostWork sum = HostWorkOfCollective() * work.transfers.size();
  for (const Kernel& kernel : work.kernels) sum += HostWorkOf(kernel);
  return sum;
}

HostWork HostWorkOfCollective() { return {kCollectiveCalls, 1}; }

HostWork HostWorkOfRecompute(const HostWork& plain, size_t kept_nodes) {
  return {kRecomputeFactor * plain.calls + kKeptNodeCalls * kept_nodes, plain.launches};
}

HostWork HostWorkOfPipelineStage() { return {kStageCalls, 4}; }

HostWork HostWorkOfDeferring(size_t gradients) { return {.calls = kDeferredCalls * gradients}; }

HostWork HostWorkOfOffload(double storages) { return HostWork{kOffloadCalls, 2} * storages; }

ParameterHostWork HostWorkOfParameters(absl::Span<const ParameterUse> members,
                                       const Storage& storage, MicroBatchPlace place,
                                       const Mesh& mesh) {
  if (members.empty()) return {};
  const ParameterUse& use = members.front();
  const double count = members.size();
  const double trained = std::ranges::count(members, true, &ParameterUse::is_trained);
  const bool is_cast = use.stored != use.type.dtype;
  const bool gathers = storage.gather != Gather::kPerStep || place.is_first;
  ParameterHostWork work;
  if (!storage.has_axes()) {
    // Without a group, the casts are among its segment's kernels.
    if (storage.needs_group()) {
      work.forward = Launches(gathers ? count : 0);
      work.backward = Launches(trained);
    }
    if (!place.is_first) work.backward += Launches(trained);
    return work;
  }

  const bool is_sharded = GroupSize(mesh, storage.shard_axes) > 1;
  const double narrowed = std::ranges::count(members, true, &ParameterUse::gathers_fp8);
  const HostWork gathering = Gathering(count, is_cast, is_sharded) +
                             HostWork{kNarrowingCalls, 1} * (storage.can_gather_fp8() * narrowed);
  work.forward = work.backward = {.calls = kUnitCalls + kUnitParameterCalls * count};
  if (gathers) work.forward += gathering;
  if (is_sharded && !storage.holds()) work.backward += work.regather = gathering;
  if (trained == 0) return work;
  // Gradients are added to those that wait whole, or to the shards of earlier reductions.
  const bool waits_wider = !storage.reduces_each && use.reduced != use.type.dtype;
  const bool waits_for_replicas = storage.reduces_each && !storage.replicate_axes.empty();
  if (!place.is_first || (waits_wider && !place.is_last)) {
    work.backward += Launches(waits_for_replicas ? 1 : trained);
  }
  if (place.is_last || storage.reduces_each) {
    work.backward += {kReduceCalls + kReduceParameterCalls * trained,
                      (is_sharded ? 3.0 : 4.0) + (use.reduced != use.stored ? 1 : 0)};
  }
  if (place.is_last && GroupSize(mesh, storage.replicate_axes) > 1) {
    work.backward += HostWorkOfCollective();
  }
  return work;
}

HostWork HostWorkOfUpdate(absl::Span<const TrainedShard> shards, Optimizer optimizer,
                          bool is_distributed) {
  std::map<std::string_view, std::vector<double>> by_dtype;
  absl::Span<const int> operators;
  HostWork work;
  for (const TrainedShard& shard : shards) {
    const Update update = optimizer.update(shard, DeviceType::kCuda);
    work += HostWork{is_distributed ? kDistributedCalls : 1, 1} * update.launches;
    if (!update.is_foreach()) continue;
    operators = update.tensors_per_launch;
    by_dtype[shard.dtype.name()].push_back(shard.elements);
    work.calls += operators.size() * (is_distributed ? kDistributedUpdateCalls : kUpdateCalls);
  }
  for (int most_tensors : operators) {
    for (const auto& [dtype, elements] : by_dtype) {
      work += HostWork{kFurtherLaunchCalls, 1} * ForeachLaunches(elements, most_tensors);
    }
  }
  return work;
}

Clocks Clocks::Of(double host, double busy) { return {host, busy, std::max(host, busy)}; }

Clocks Clocks::Then(const Clocks& next) const {
  return {host + next.host, busy + next.busy, std::max(finish + next.busy, host + next.finish)};
}

}  // namespace meshplan

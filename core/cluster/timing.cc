#include "core/cluster/timing.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/base/checked.h"
#include "core/cluster/efficiency_table.h"

namespace meshplan {
namespace {

// docs/time.md says where each comes from, and how well they predict published runs.
constexpr double kGpuLaunchSeconds = 2e-6, kCpuCallSeconds = 4e-6;
constexpr double kLinkEfficiency = 0.78;
constexpr double kHostBytesPerSecond = 60e9;  // Of a node.
// Of other stacks' kernels, relative to eager PyTorch's.
constexpr double kFlash2023Speed = 0.445;
constexpr double kFusedTraffic = 0.55;

double LaunchSeconds(const Device& device, int launches) {
  return device.type == DeviceType::kCpu ? kCpuCallSeconds : launches * kGpuLaunchSeconds;
}

ByWork::Class ClassOf(const Kernel& kernel) {
  if (kernel.kind == Kernel::kAttention) return ByWork::kAttention;
  if (kernel.is_convolution()) return ByWork::kConvolutions;
  return kernel.kind == Kernel::kMatmul ? ByWork::kProducts : ByWork::kMemory;
}

double Bandwidth(const Link& link) {
  return link.bytes_per_second * (link.measured_by.empty() ? kLinkEfficiency : 1);
}

// How many devices of a group share a node.
int64_t DevicesInNode(const Mesh& mesh, const Axes& axes, int devices_per_node) {
  int64_t count = 1, stride = 1;
  for (int axis = static_cast<int>(mesh.size()) - 1; axis >= 0; stride *= mesh[axis--]) {
    if (absl::c_linear_search(axes, axis) && devices_per_node % stride == 0) {
      count *= std::gcd(devices_per_node / stride, mesh[axis]);
    }
  }
  return count;
}

}  // namespace

Timing::Timing(Cluster cluster, Mesh mesh, Kernels kernels, RowShares shares)
    : cluster_(std::move(cluster)),
      mesh_(std::move(mesh)),
      kernels_(kernels),
      shares_(std::move(shares)),
      table_(FindEfficiencyTable(cluster_.device.efficiency_table)),
      replicas_(ReplicasOf(0, static_cast<int>(cluster_.devices() / DevicesOf(mesh_)))) {}

Timing Timing::OfMesh(int index) const {
  if (cluster_.parts.empty()) return *this;
  Cluster own = RanksOf(cluster_, index * DevicesOf(mesh_), DevicesOf(mesh_));
  own.inter_node = cluster_.inter_node;  // Its neighbours may be of another kind.
  own.nodes = cluster_.nodes;
  Timing timing(std::move(own), mesh_, kernels_);
  if (!shares_.empty()) timing.replicas_ = ReplicasOf(index, index + 1);
  return timing;
}

Timing Timing::Slowed(const ByWork& scales) const {
  Timing slowed = *this;
  slowed.cluster_ = meshplan::Slowed(cluster_, scales);
  return slowed;
}

std::vector<Timing::Replica> Timing::ReplicasOf(int first, int end) const {
  if (shares_.empty()) return {{cluster_.device, table_}};
  // The other axes may split a position's rows further, and then some device has the odd ones.
  const int64_t most = MostRows(shares_), inner = std::gcd(most, DevicesOf(mesh_) / mesh_.front());
  std::map<int, int64_t> rows;  // By part.
  for (const Stretch& stretch : Stretches(cluster_, mesh_, end)) {
    if (stretch.mesh < first) continue;
    rows[stretch.part] = std::max(rows[stretch.part], RoundUp(MostRows(shares_, stretch), inner));
  }
  std::vector<Replica> replicas;
  for (const auto& [part, count] : rows) {
    const Device& own = cluster_.parts[part].device;
    replicas.push_back({own, FindEfficiencyTable(own.efficiency_table), 1.0 * count / most});
  }
  std::ranges::stable_sort(replicas, std::greater(), &Replica::share);
  return replicas;
}

double Timing::MemorySecondsOn(const Device& device, double bytes) const {
  return device.slowdown * cluster_.scales[ByWork::kMemory] *
         StreamSeconds(kernels_.fused ? kFusedTraffic * bytes : bytes, device);
}

Kernel::Family Timing::AttentionFamily(const Kernel& kernel, const Device& device) const {
  // Other stacks' fused kernels take cuDNN's for whatever mask a program gives to another.
  if (kernel.family == Kernel::Family::kCudnnAttention || (kernel.is_named && !kernels_.fused))
    return kernel.family;
  if (kernels_.attention != Kernels::Attention::kPyTorch || !device.cudnn_attention ||
      kernel.dtype.bytes() > 2 || kernel.width > kWidestCudnnHead) {
    return kernel.family;
  }
  // A causal call has no mask, and is not flash attention's only if its values are narrower.
  const bool has_mask = kernel.family != Kernel::Family::kFlashAttention && !kernel.causal;
  return has_mask ? Kernel::Family::kMaskedCudnnAttention : Kernel::Family::kCudnnAttention;
}

KernelTime Timing::TimeOn(const Replica& replica, const Kernel& traced) const {
  const auto& [device, table, share] = replica;
  Kernel kernel = share < 1 ? OnShare(traced, share) : traced;
  if (kernel.kind == Kernel::kAttention) kernel.family = AttentionFamily(kernel, device);
  KernelTime time = TimeKernel(kernel, device, table);
  time.is_covered &= !kernel.is_flex;
  if (kernel.kind == Kernel::kAttention && kernels_.attention == Kernels::Attention::kFlash2023) {
    time.seconds /= kFlash2023Speed;
  } else if (!kernel.is_costly() && kernels_.fused) {
    time.seconds *= kFusedTraffic;
  }
  const ByWork& scales = cluster_.scales;
  time.seconds = (time.seconds * scales[ClassOf(kernel)] +
                  LaunchSeconds(device, kernel.launches) * scales[ByWork::kCalls]) *
                 device.slowdown;
  time.seconds = (time.seconds + MemorySecondsOn(device, kernel.extra_bytes)) *
                 kernel.time_scale.scale * kernel.runs;
  return time;
}

double Timing::Seconds(CollectiveKind kind, const Axes& axes, double bytes,
                       double latency_share) const {
  const double devices = GroupSize(mesh_, axes);
  if (!Communicates(kind) || devices == 1) return 0;
  const double local = DevicesInNode(mesh_, axes, cluster_.devices_per_node);
  const double seconds =
      cluster_.scales[ByWork::kTraffic] * LinkSeconds(kind, devices, local, bytes, latency_share);
  // A table holds for the very link on which it was measured.
  if (table_ == nullptr || local < devices || cluster_.intra_node != table_->measured_on.intra_node)
    return seconds;
  const auto found = table_->collectives.find(kind);
  if (found == table_->collectives.end()) return seconds;
  return seconds / found->second.At({.bytes = bytes / latency_share, .devices = devices});
}

double Timing::LinkSeconds(CollectiveKind kind, double devices, double local, double bytes,
                           double latency_share) const {
  const double nodes = devices / local;
  const Link &intra = cluster_.intra_node, &inter = cluster_.inter_node;
  const auto through = [&](const Link& link, double share) {
    return bytes * share / Bandwidth(link);
  };

  if (kind == CollectiveKind::kMirror || kind == CollectiveKind::kShift) {
    const Link& link = nodes > 1 ? inter : intra;
    return through(link, 1) + latency_share * link.latency_seconds;
  }
  if (kind == CollectiveKind::kAllToAll) {  // Each part goes straight to its peer.
    return std::max(local > 1 ? through(intra, (local - 1) / devices) : 0,
                    nodes > 1 ? through(inter, 1 - 1 / nodes) : 0) +
           latency_share * (nodes > 1 ? inter : intra).latency_seconds;
  }
  // Rings. They leave a node through the adapters of all the group's devices in it.
  const double share = 1 - 1 / devices;
  const double sending = std::max(local > 1 ? through(intra, share) : 0,
                                  nodes > 1 ? through(inter, share / local) : 0);
  const double hops = (local > 1 ? (devices - nodes) * intra.latency_seconds : 0) +
                      (nodes > 1 ? (nodes - 1) * inter.latency_seconds : 0);
  return (kind == CollectiveKind::kAllReduce ? 2 : 1) * (sending + latency_share * hops);
}

double Timing::SendSeconds(double bytes) const {
  const Link& link = cluster_.nodes > 1 ? cluster_.inter_node : cluster_.intra_node;
  return cluster_.scales[ByWork::kTraffic] * (link.latency_seconds + bytes / Bandwidth(link));
}

double Timing::OffloadSeconds(double buffers, double bytes) const {
  const Link& host = cluster_.host;
  const double sending =
      host.bytes_per_second > 0 ? bytes / Bandwidth(host) : MemorySeconds(2 * bytes);
  return 2 * (buffers * (LaunchSeconds(device(), 1) + host.latency_seconds) + sending);
}

double Timing::HostMemorySeconds(double bytes) const {
  if (device().type == DeviceType::kCpu) return MemorySeconds(bytes);
  return bytes * cluster_.devices_per_node / kHostBytesPerSecond;
}

double Timing::ExposedSeconds(double traffic_seconds, double busy_seconds) const {
  const double hidden = device().overlaps_traffic() ? std::min(traffic_seconds, busy_seconds) : 0;
  return traffic_seconds - (1 - kOverlapLoss) * hidden;
}

double Timing::KernelSeconds(const Work& work) const {
  double longest = 0;
  for (const Replica& replica : replicas_) {
    double seconds = 0;
    for (const Kernel& kernel : work.kernels) seconds += TimeOn(replica, kernel).seconds;
    longest = std::max(longest, seconds);
  }
  return longest;
}

double Timing::Seconds(const Transfer& transfer) const {
  if (ReachesHost(transfer.kind)) return HostCopySeconds(transfer.bytes);
  if (transfer.routed && kernels_.deep_ep) return DeepEpSeconds(transfer);
  return Seconds(transfer.kind, transfer.axes, transfer.bytes);
}

// A token goes once to each node that has any of its experts, and from there once to each such
// device. The second hop runs beside the first.
double Timing::DeepEpSeconds(const Transfer& transfer) const {
  const double devices = GroupSize(mesh_, transfer.axes);
  const double nodes = devices / DevicesInNode(mesh_, transfer.axes, cluster_.devices_per_node);
  const auto to_each_of = [&](double groups) {
    const double chance = 1 - std::pow(1 - 1 / groups, transfer.routed->choices);
    return transfer.bytes * transfer.routed->token_share * chance;
  };
  const Link &intra = cluster_.intra_node, &inter = cluster_.inter_node;
  const double inside =
      nodes < devices ? (devices - nodes) * to_each_of(devices) / Bandwidth(intra) : 0;
  const double between = nodes > 1 ? (nodes - 1) * to_each_of(nodes) / Bandwidth(inter) : 0;
  return cluster_.scales[ByWork::kTraffic] *
         (std::max(inside, between) + (nodes > 1 ? inter : intra).latency_seconds);
}

// The stream takes its transfers in order, each once the kernels before it have run.
double Timing::ShownSeconds(const Work& work, bool (*is_on_stream)(CollectiveKind)) const {
  const bool overlaps =
      device().overlaps_traffic() && absl::c_any_of(work.transfers, [&](const Transfer& each) {
        return each.ticket && is_on_stream(each.kind);
      });
  double now = 0, stream_end = 0, all = 0, stalled = 0;
  double beside_another = 0;  // Micro-batch, whose kernels take as long as this one's.
  const auto stall_until = [&](double end) {
    stalled += std::max(end - now, 0.0);
    now = std::max(now, end);
  };
  std::map<int64_t, double> ends;  // By ticket.
  auto wait = work.waits.begin();
  auto run_kernels = [&, next = size_t{0}](size_t end) mutable {
    for (; overlaps && next < end; ++next) {
      for (; wait != work.waits.end() && wait->after_kernels <= next; ++wait)
        stall_until(ends[wait->ticket]);
      now += Seconds(work.kernels[next]);
    }
  };
  for (const Transfer& transfer : work.transfers) {
    if (!is_on_stream(transfer.kind)) continue;
    const double seconds = Seconds(transfer);
    if (transfer.routed && kernels_.overlap_micro_batches) {
      beside_another += seconds;
      continue;
    }
    run_kernels(transfer.after_kernels);
    all += seconds;
    stream_end = std::max(now, stream_end) + seconds;
    if (transfer.ticket) {
      ends[*transfer.ticket] = stream_end;
    } else {
      stall_until(stream_end);
    }
  }
  run_kernels(work.kernels.size());
  stall_until(stream_end);
  return (overlaps ? ExposedSeconds(all, all - stalled) : all) +
         (beside_another > 0 ? ExposedSeconds(beside_another, KernelSeconds(work)) : 0);
}

}  // namespace meshplan

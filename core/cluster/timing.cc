#include "core/cluster/timing.h"

#include <algorithm>
#include <numeric>

#include "absl/algorithm/container.h"

namespace meshplan {
namespace {

// docs/time.md says where each comes from, and how well they predict published runs.
constexpr double kLaunchSeconds = 4e-6;
constexpr double kMemoryEfficiency = 0.65;
constexpr double kLinkEfficiency = 0.78;
// At these sizes a kernel reaches half of its efficiency.
constexpr double kHalfDepth = 296, kHalfKeys = 920, kHalfWaves = 0.5;
constexpr double kTileElements = 128 * 128;
// Of other stacks' kernels, relative to eager PyTorch's.
constexpr double kFlash2023Speed = 0.47;
constexpr double kFusedTraffic = 0.55;

double Saturation(double size, double half) { return size / (size + half); }

double MovingSeconds(const Device& device, double bytes) {
  return bytes / (device.memory_bytes_per_second * kMemoryEfficiency);
}

double ArithmeticSeconds(const Device& device, const Kernels& kernels, const Kernel& kernel) {
  if (kernel.flop == 0) return 0;
  const bool is_half =
      kernel.dtype.bytes() <= 2 && !(device.emulates_bfloat16 && kernel.dtype == DType::kBFloat16);
  const double peak = is_half ? device.half_flop_per_second : device.float_flop_per_second;
  const double seconds = kernel.flop / (peak * device.matmul_efficiency);
  if (kernel.depth == 0) return seconds;
  const double depth = kernel.depth;
  if (kernel.kind == Kernel::kAttention) {
    const bool is_early = kernels.attention == Kernels::Attention::kFlash2023;
    const double efficiency = device.attention_efficiency * (is_early ? kFlash2023Speed : 1);
    return kernel.flop * (kernel.causal ? 0.5 : 1) / (peak * efficiency) /
           Saturation(depth, kHalfKeys);
  }
  const double waves =
      std::max<int64_t>(kernel.outputs, 1) / kTileElements / device.multiprocessors;
  return seconds / Saturation(depth, kHalfDepth) / Saturation(waves, kHalfWaves);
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

double Timing::MemorySeconds(double bytes) const {
  return MovingSeconds(device(), kernels_.fused ? kFusedTraffic * bytes : bytes);
}

double Timing::Seconds(const Kernel& kernel) const {
  const double busy = kernel.is_costly() ? std::max(ArithmeticSeconds(device(), kernels_, kernel),
                                                    MovingSeconds(device(), kernel.bytes))
                                         : MemorySeconds(kernel.bytes);
  return kernel.pace.scale * (kLaunchSeconds + busy);
}

double Timing::Seconds(CollectiveKind kind, const Axes& axes, double bytes,
                       double latency_share) const {
  const double devices = GroupSize(mesh_, axes);
  if (!Communicates(kind) || devices == 1) return 0;
  const double local = DevicesInNode(mesh_, axes, cluster_.devices_per_node);
  const double nodes = devices / local;
  const Link &intra = cluster_.intra_node, &inter = cluster_.inter_node;
  const auto through = [&](const Link& link, double share) {
    return bytes * share / Bandwidth(link);
  };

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
  return link.latency_seconds + bytes / Bandwidth(link);
}

double Timing::OffloadSeconds(double buffers, double bytes) const {
  const Link& host = cluster_.host;
  const double sending =
      host.bytes_per_second > 0 ? bytes / Bandwidth(host) : MemorySeconds(2 * bytes);
  return 2 * (buffers * (kLaunchSeconds + host.latency_seconds) + sending);
}

double Timing::ExposedSeconds(double traffic_seconds, double busy_seconds) const {
  const double hidden = device().overlaps_traffic() ? std::min(traffic_seconds, busy_seconds) : 0;
  return traffic_seconds - (1 - kOverlapLoss) * hidden;
}

double Timing::KernelSeconds(const Work& work) const {
  double seconds = 0;
  for (const Kernel& kernel : work.kernels) seconds += Seconds(kernel);
  return seconds;
}

double Timing::TransferSeconds(const Work& work) const {
  double seconds = 0;
  for (const Transfer& transfer : work.transfers) {
    seconds += Seconds(transfer.kind, {transfer.axis}, transfer.bytes);
  }
  return seconds;
}

}  // namespace meshplan

#include "core/cluster/parts.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace meshplan {
namespace {

void TakeSlower(const Link& other, Link& link) {
  if (other.bytes_per_second == 0) return;  // That part needs none.
  if (link.bytes_per_second == 0 || other.bytes_per_second < link.bytes_per_second) link = other;
}

double ProductRate(const Cluster& part) {
  return part.device.half_flop_per_second * part.device.matmul_efficiency / part.device.slowdown;
}

}  // namespace

Cluster Joined(std::vector<Cluster> parts) {
  if (parts.size() == 1) return std::move(parts.front());
  Cluster all = std::ranges::min(parts, {}, ProductRate);
  Device& device = all.device;
  int64_t devices = 0, offload_bytes = all.host_memory_bytes / all.devices_per_node;
  for (const Cluster& part : parts) {
    for (auto rate : {&Device::memory_bytes_per_second, &Device::float_flop_per_second,
                      &Device::tf32_flop_per_second, &Device::fp8_flop_per_second}) {
      device.*rate = std::min(device.*rate, part.device.*rate);
    }
    for (auto bytes : {&Device::context_bytes, &Device::blas_workspace_bytes}) {
      device.*bytes = std::max(device.*bytes, part.device.*bytes);
    }
    device.memory_bytes = std::min(device.memory_bytes, part.device.memory_bytes);
    device.host_call_seconds = std::max(device.host_call_seconds, part.device.host_call_seconds);
    for (auto link : {&Cluster::intra_node, &Cluster::inter_node, &Cluster::host}) {
      TakeSlower(part.*link, all.*link);
    }
    all.devices_per_node = std::gcd(all.devices_per_node, part.devices_per_node);
    offload_bytes = std::min(offload_bytes, part.host_memory_bytes / part.devices_per_node);
    devices += part.devices();
  }
  all.nodes = static_cast<int>(std::min<int64_t>(devices / all.devices_per_node, 1'000'000'001));
  all.host_memory_bytes = offload_bytes * all.devices_per_node;
  all.parts = std::move(parts);
  return all;
}

Cluster RanksOf(const Cluster& cluster, int64_t first, int64_t count) {
  std::vector<Cluster> covered;
  for (Cluster part : cluster.parts.empty() ? std::vector{cluster} : cluster.parts) {
    const int64_t own = std::min(first + count, part.devices()) - std::max<int64_t>(first, 0);
    first -= part.devices();
    if (own <= 0) continue;
    part.nodes = static_cast<int>((own + part.devices_per_node - 1) / part.devices_per_node);
    covered.push_back(std::move(part));
  }
  return Joined(std::move(covered));
}

Cluster Slowed(Cluster cluster, const ByWork& scales) {
  for (size_t work = 0; work < scales.size(); ++work) cluster.scales[work] *= scales[work];
  cluster.device.host_call_seconds *= scales[ByWork::kCalls];
  for (Cluster& part : cluster.parts) part = Slowed(std::move(part), scales);
  return cluster;
}

int64_t ExtraBytes(const Cluster& cluster, int64_t first, int64_t count) {
  constexpr double kLiveShare = 0.9;  // The allocator needs the rest.
  if (cluster.parts.empty()) return 0;
  return kLiveShare *
         (RanksOf(cluster, first, count).device.memory_bytes - cluster.device.memory_bytes);
}

std::vector<Stretch> Stretches(const Cluster& cluster, const Mesh& mesh, int meshes) {
  const int64_t size = DevicesOf(mesh), inner = size / mesh.front();
  std::vector<Stretch> stretches;
  int64_t first = 0;
  for (int part = 0; part < cluster.parts.size(); ++part) {
    const int64_t end = first + cluster.parts[part].devices();
    for (auto index = static_cast<int>(first / size); index < meshes && index * size < end;
         ++index) {
      const int64_t from = std::max<int64_t>(first - index * size, 0),
                    to = std::min(end - index * size, size);
      stretches.push_back({part, index, static_cast<int>(from / inner),
                           static_cast<int>((to + inner - 1) / inner)});
    }
    first = end;
  }
  return stretches;
}

int64_t MostRows(const RowShares& shares) {
  return std::ranges::max(shares, {}, &RowShare::rows).rows;
}

int64_t MostRows(const RowShares& shares, const Stretch& stretch) {
  int64_t most = 0;
  for (int begin = 0; const auto& [positions, rows] : shares) {
    if (begin < stretch.end && stretch.begin < begin + positions) most = std::max(most, rows);
    begin += positions;
  }
  return most;
}

}  // namespace meshplan

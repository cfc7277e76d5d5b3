#include "core/cluster/validate.h"

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/cluster/efficiency_table.h"

namespace meshplan {
namespace {

// The limits keep every product and quotient of the time model finite.
absl::Status CheckRange(std::string_view field, double value, double low, double high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return Invalid("cluster.", field, " is ", value, ", but must be from ", low, " to ", high);
}

absl::Status CheckRate(std::string_view field, double value) {
  return CheckRange(field, value, 1, 1e24);
}

absl::Status CheckLink(std::string_view field, const Link& link) {
  RETURN_IF_ERROR(CheckRate(absl::StrCat(field, ".bytes_per_second"), link.bytes_per_second));
  return CheckRange(absl::StrCat(field, ".latency_seconds"), link.latency_seconds, 0, 60);
}

}  // namespace

absl::Status ValidateCluster(const Cluster& cluster) {
  const Device& device = cluster.device;
  for (const Cluster& part : cluster.parts) {
    if (part.device.type != device.type) return Invalid("cluster has both CPUs and GPUs");
  }
  RETURN_IF_ERROR(CheckRange("nodes", cluster.nodes, 1, 1e9));
  RETURN_IF_ERROR(CheckRange("devices_per_node", cluster.devices_per_node, 1, 1e9));
  RETURN_IF_ERROR(CheckRate("device.memory_bytes", device.memory_bytes));
  RETURN_IF_ERROR(CheckRate("device.memory_bytes_per_second", device.memory_bytes_per_second));
  RETURN_IF_ERROR(CheckRate("device.half_flop_per_second", device.half_flop_per_second));
  RETURN_IF_ERROR(CheckRate("device.float_flop_per_second", device.float_flop_per_second));
  RETURN_IF_ERROR(CheckRange("device.matmul_efficiency", device.matmul_efficiency, 0.001, 1));
  RETURN_IF_ERROR(CheckRange("device.attention_efficiency", device.attention_efficiency, 0.001, 1));
  RETURN_IF_ERROR(CheckRange("device.multiprocessors", device.multiprocessors, 1, 1e6));
  RETURN_IF_ERROR(CheckRange("device.context_bytes", device.context_bytes, 0, 1e18));
  RETURN_IF_ERROR(CheckRange("device.blas_workspace_bytes", device.blas_workspace_bytes, 0, 1e12));
  if (device.fp8_flop_per_second != 0) {
    RETURN_IF_ERROR(CheckRate("device.fp8_flop_per_second", device.fp8_flop_per_second));
  }
  if (device.tf32_flop_per_second != 0) {
    RETURN_IF_ERROR(CheckRate("device.tf32_flop_per_second", device.tf32_flop_per_second));
  }
  RETURN_IF_ERROR(CheckRange("device.memory_efficiency", device.memory_efficiency, 0.001, 1));
  RETURN_IF_ERROR(CheckRange("device.host_call_seconds", device.host_call_seconds, 0, 1));
  RETURN_IF_ERROR(CheckRange("slowdown", device.slowdown, 1e-4, 1e4));
  RETURN_IF_ERROR(ValidateEfficiencyTable(device.efficiency_table));
  if (cluster.devices_per_node > 1) RETURN_IF_ERROR(CheckLink("intra_node", cluster.intra_node));
  if (cluster.nodes > 1) RETURN_IF_ERROR(CheckLink("inter_node", cluster.inter_node));
  RETURN_IF_ERROR(CheckRange("host_memory_bytes", cluster.host_memory_bytes, 0, 1e18));
  if (cluster.offload_bytes() > 0 || cluster.host.bytes_per_second != 0) {
    RETURN_IF_ERROR(CheckLink("host", cluster.host));
  }
  return absl::OkStatus();
}

absl::Status ValidateMesh(const Mesh& mesh, const Cluster& cluster, int meshes, bool may_idle) {
  if (mesh.size() > kMaxMeshAxes) {
    return Invalid("mesh has ", mesh.size(), " axes, but the limit is ", kMaxMeshAxes);
  }
  double devices = meshes;  // A product of six ints can overflow any integer.
  for (int size : mesh) {
    if (size < 1) return Invalid("mesh has an axis of size ", size, ", but sizes must be positive");
    devices *= size;
  }
  if (devices == cluster.devices() || (may_idle && devices < cluster.devices()))
    return absl::OkStatus();
  return Invalid("mesh ", absl::StrJoin(mesh, "x"), " has ", absl::StrFormat("%.0f", devices),
                 " devices, but the cluster has ", cluster.devices());
}

}  // namespace meshplan

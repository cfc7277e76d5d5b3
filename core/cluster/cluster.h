// The hardware that a plan is for: a device's figures, the links between devices, and how many
// there are.

#ifndef MESHPLAN_CORE_CLUSTER_CLUSTER_H_
#define MESHPLAN_CORE_CLUSTER_CLUSTER_H_

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "core/graph/tensor_type.h"

namespace meshplan {

// Rates are the nominal ones of the data sheet.
struct Device {
  std::string name;
  DeviceType type = DeviceType::kCpu;
  int64_t memory_bytes = 0;
  double memory_bytes_per_second = 0;
  double half_flop_per_second = 0;
  double float_flop_per_second = 0;
  double matmul_efficiency = 0.75;  // The share of the peak rate that a large product reaches.
  int multiprocessors = 1;
  double attention_efficiency = 0.5;  // The share that PyTorch's flash attention reaches.
  bool emulates_bfloat16 = false;
  // What the driver, the CUDA context and the libraries' kernels take from `memory_bytes` before
  // PyTorch's allocator gets any.
  int64_t context_bytes = 0;
  int64_t blas_workspace_bytes = 0;  // What PyTorch allocates for each cuBLAS handle and stream.
  double tf32_flop_per_second = 0;   // 0 if it has no TF32.
  bool tf32_matmul = false;          // The job allows TF32 in products, as in convolutions.
  double memory_efficiency = 0.85;   // The share of the bandwidth that a large copy reaches.
  std::string efficiency_table;      // Empty if no GPU of its design was measured.
  bool cudnn_attention = false;      // PyTorch prefers cuDNN's attention on it.
  double host_call_seconds = 14e-6;  // What its host takes to queue one elementwise operator.
  double fp8_flop_per_second = 0;    // 0 if it has no products of PyTorch's float8 types.
  double slowdown = 1;               // All its work takes so many times what the figures give.

  // Whether FSDP2 gathers and reduces beside the computation. On the CPU it has no streams.
  bool overlaps_traffic() const { return type == DeviceType::kCuda; }
};

struct Link {
  double bytes_per_second = 0;  // For one device, in one direction.
  double latency_seconds = 0;   // Of one hop.
  std::string measured_by;      // Empty if the bandwidth is nominal.

  bool operator==(const Link&) const = default;
};

// The classes of work whose speeds reported runs tell apart. The API's `ByWork` describes them.
struct ByWork : std::array<double, 6> {
  enum Class { kProducts, kAttention, kConvolutions, kMemory, kCalls, kTraffic };

  static ByWork All(double value) { return {{value, value, value, value, value, value}}; }
};

// Nodes of devices. Ranks count through the devices of one node, then the next.
struct Cluster {
  Device device;
  int nodes = 1;
  int devices_per_node = 1;
  Link intra_node, inter_node;
  Link host;                       // Between a device and the memory of its node.
  int64_t host_memory_bytes = 0;   // What the devices of a node may offload together.
  ByWork scales = ByWork::All(1);  // Each takes so many times what the figures give.
  // If its nodes differ, the runs of equal ones, in order. The other fields then have the least
  // favourable figure of any, so what is planned with them holds on every rank.
  std::vector<Cluster> parts;

  int64_t devices() const { return int64_t{nodes} * devices_per_node; }

  // For one device. The CPU's host memory is its own, so offloading gains nothing there.
  int64_t offload_bytes() const {
    return device.type == DeviceType::kCpu ? 0 : host_memory_bytes / devices_per_node;
  }
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_CLUSTER_CLUSTER_H_

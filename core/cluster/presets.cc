#include "core/cluster/presets.h"

#include <algorithm>
#include <cmath>

#include "absl/log/check.h"

namespace meshplan {
namespace {

constexpr double kGiB = 1 << 30;
constexpr double kGB = 1e9 / kGiB;  // For a size in GiB.

// What the GPUs of one design share.
struct Architecture {
  const char* efficiency_table;
  double host_call_seconds;  // On the processors that servers of its time have.
  int64_t blas_workspace_bytes;
  bool cudnn_attention = false, emulates_bfloat16 = false;
  bool has_fp8 = false;  // At twice the rate of 16 bits. AMD's has other types.
};

constexpr int64_t kSmallWorkspace = 8320 << 10, kLargeWorkspace = 32 << 20;
constexpr Architecture kVolta{"v100-32gb", 20e-6, kSmallWorkspace, false, true};
constexpr Architecture kAmpere{"a100-80gb", 20e-6, kSmallWorkspace};
constexpr Architecture kAda{"l40s-48gb", 14e-6, kSmallWorkspace, false, false, true};
constexpr Architecture kSmallAda{"l4-24gb", 14e-6, kSmallWorkspace, false, false, true};
constexpr Architecture kHopper{"h100-80gb", 14e-6, kLargeWorkspace, true, false, true};
constexpr Architecture kBlackwell{"b200-180gb", 14e-6, kLargeWorkspace, true, false, true};
constexpr Architecture kCdna3{"", 14e-6, kLargeWorkspace};

struct GpuRow {
  const char* name;
  Architecture architecture;
  double gibibytes, gigabytes_per_second;
  double half_teraflops, tf32_teraflops, float_teraflops;
  int multiprocessors;
  double matmul_efficiency, attention_efficiency, memory_efficiency;
  double board_gigabytes_per_second;  // NVLink or the like among all GPUs of a node, or 0 for PCIe.
  double host_gigabytes_per_second, network_gigabits_per_second;
};

// Sizes and rates are from the makers' data sheets: dense, and with float32 accumulation.
// docs/clusters.md says where the efficiencies and the networks come from.
// clang-format off
constexpr GpuRow kGpus[] = {
  //                               memory       TFLOP/s                  efficiency         links
  // name             architecture GiB    GB/s  half    tf32   float SMs matmul attn  mem   board host network
  {"v100-16gb",       kVolta,      16,    900,  125,    0,     15.7,  80, 0.75, 0.3,  0.9,  150,  16,  50},
  {"v100-32gb",       kVolta,      32,    900,  125,    0,     15.7,  80, 0.75, 0.3,  0.9,  150,  16,  50},
  {"v100-pcie-16gb",  kVolta,      16,    900,  112,    0,     14,    80, 0.75, 0.3,  0.9,  0,    16,  25},
  {"v100-pcie-32gb",  kVolta,      32,    900,  112,    0,     14,    80, 0.75, 0.3,  0.9,  0,    16,  25},
  {"a100-40gb",       kAmpere,     40,    1555, 312,    156,   19.5, 108, 0.81, 0.67, 0.88, 300,  32,  200},
  {"a100-80gb",       kAmpere,     80,    2039, 312,    156,   19.5, 108, 0.81, 0.67, 0.87, 300,  32,  200},
  {"a100-pcie-40gb",  kAmpere,     40,    1555, 312,    156,   19.5, 108, 0.7,  0.58, 0.88, 0,    32,  25},
  {"a100-pcie-80gb",  kAmpere,     80,    1935, 312,    156,   19.5, 108, 0.74, 0.6,  0.87, 0,    32,  25},
  {"a800-80gb",       kAmpere,     80,    2039, 312,    156,   19.5, 108, 0.81, 0.67, 0.87, 200,  32,  200},
  {"a800-pcie-80gb",  kAmpere,     80,    1935, 312,    156,   19.5, 108, 0.74, 0.6,  0.87, 0,    32,  25},
  {"a10g-24gb",       kAmpere,  24 * kGB, 600,  70,     35,    35,    80, 0.85, 0.7,  0.83, 0,    32,  25},
  {"rtx-3090-24gb",   kAmpere,     24,    936,  71,     35.6,  35.6,  82, 0.9,  0.75, 0.9,  0,    32,  25},
  {"l4-24gb",         kSmallAda,24 * kGB, 300,  121,    60,    30.3,  58, 0.5,  0.5,  0.78, 0,    32,  25},
  {"l40s-48gb",       kAda,     48 * kGB, 864,  362,    183,   91.6, 142, 0.52, 0.5,  0.8,  0,    32,  25},
  {"rtx-4090-24gb",   kAda,        24,    1008, 165.2,  82.6,  82.6, 128, 0.9,  0.75, 0.9,  0,    32,  25},
  {"h100-80gb",       kHopper,     80,    3350, 989,    495,   67,   132, 0.68, 0.36, 0.9,  450,  64,  400},
  {"h100-pcie-80gb",  kHopper,     80,    2000, 756,    378,   51,   114, 0.58, 0.32, 0.9,  0,    64,  100},
  {"h100-nvl-94gb",   kHopper,     94,    3900, 835,    417,   60,   132, 0.58, 0.32, 0.9,  0,    64,  100},
  {"h200-141gb",      kHopper,     140,   4800, 989,    495,   67,   132, 0.68, 0.36, 0.9,  450,  64,  400},
  {"h200-nvl-141gb",  kHopper,     140,   4800, 835,    417,   60,   132, 0.68, 0.36, 0.9,  0,    64,  100},
  {"gh200-96gb",      kHopper,     96,    4000, 989,    495,   67,   132, 0.68, 0.36, 0.9,  450,  450, 400},
  {"gh200-144gb",     kHopper,     144,   4900, 989,    495,   67,   132, 0.68, 0.36, 0.9,  450,  450, 400},
  {"b200-180gb",      kBlackwell,  179,   8000, 2250,   1125,  80,   148, 0.49, 0.18, 0.85, 900,  64,  400},
  {"gb200-186gb",     kBlackwell,  185,   8000, 2500,   1250,  80,   152, 0.49, 0.18, 0.85, 900,  225, 400},
  {"mi300x-192gb",    kCdna3,      192,   5300, 1307.4, 653.7, 163.4, 304, 0.5, 0.25, 0.75, 448,  64,  400},
};
// clang-format on

// CUDA reports 85,029,158,912 bytes of an H100's 80 GiB, and a context takes 0.85 GB of them.
int64_t ContextBytes(double memory_bytes) {
  constexpr double kDriverShare = 1 - 85'029'158'912.0 / (80 * kGiB);
  return std::llround(kDriverShare * memory_bytes + 0.85e9);
}

Cluster ClusterOf(const GpuRow& row) {
  const Architecture& architecture = row.architecture;
  const Link host{row.host_gigabytes_per_second * 1e9, 10e-6};
  const Link board{row.board_gigabytes_per_second * 1e9, 5e-6};
  return {.device = {.name = row.name,
                     .type = DeviceType::kCuda,
                     .memory_bytes = std::llround(row.gibibytes * kGiB),
                     .memory_bytes_per_second = row.gigabytes_per_second * 1e9,
                     .half_flop_per_second = row.half_teraflops * 1e12,
                     .float_flop_per_second = row.float_teraflops * 1e12,
                     .matmul_efficiency = row.matmul_efficiency,
                     .multiprocessors = row.multiprocessors,
                     .attention_efficiency = row.attention_efficiency,
                     .emulates_bfloat16 = architecture.emulates_bfloat16,
                     .context_bytes = ContextBytes(row.gibibytes * kGiB),
                     .blas_workspace_bytes = architecture.blas_workspace_bytes,
                     .tf32_flop_per_second = row.tf32_teraflops * 1e12,
                     .memory_efficiency = row.memory_efficiency,
                     .efficiency_table = architecture.efficiency_table,
                     .cudnn_attention = architecture.cudnn_attention,
                     .host_call_seconds = architecture.host_call_seconds,
                     .fp8_flop_per_second = architecture.has_fp8 ? row.half_teraflops * 2e12 : 0},
          .intra_node = board.bytes_per_second > 0 ? board : host,
          .inter_node = {row.network_gigabits_per_second * 1e9 / 8, 10e-6},
          .host = host};
}

// A nominal process on a workstation. It is there to run plans, not to time them.
Cluster CpuCluster() {
  return {.device = {.name = "cpu",
                     .memory_bytes = int64_t{16} << 30,
                     .memory_bytes_per_second = 20e9,
                     .half_flop_per_second = 1e11,
                     .float_flop_per_second = 1e11,
                     .memory_efficiency = 0.65},
          .intra_node = {2e9, 50e-6},
          .inter_node = {1e9, 100e-6}};
}

}  // namespace

const std::vector<Cluster>& Presets() {
  static const auto& presets = *new std::vector([] {
    std::vector<Cluster> all = {CpuCluster()};
    for (const GpuRow& row : kGpus) all.push_back(ClusterOf(row));
    return all;
  }());
  return presets;
}

const Cluster& PresetNamed(std::string_view name) {
  const auto found = std::ranges::find_if(
      Presets(), [&](const Cluster& preset) { return preset.device.name == name; });
  CHECK(found != Presets().end()) << name;
  return *found;
}

}  // namespace meshplan

#include "core/cluster/kernel_time.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "core/cluster/assumptions.h"
#include "core/cluster/efficiency_table.h"

namespace meshplan {
namespace {

using Family = Kernel::Family;

constexpr double kTile = 128;  // The side of the blocks in which products and attention work.

// PyTorch lets cuDNN use TF32, and cuBLAS only if it is told to.
NumberFormat FormatOf(const Kernel& kernel, const Device& device) {
  if (kernel.dtype.bytes() <= 2) {
    const bool is_emulated =
        kernel.is_costly() && device.emulates_bfloat16 && kernel.dtype == DType::kBFloat16;
    return is_emulated ? NumberFormat::kFloat : NumberFormat::kHalf;
  }
  const bool allows_tf32 =
      kernel.is_convolution() || (kernel.kind == Kernel::kMatmul && device.tf32_matmul);
  return allows_tf32 && kernel.dtype == DType::kFloat32 && device.tf32_flop_per_second > 0
             ? NumberFormat::kTf32
             : NumberFormat::kFloat;
}

bool IsFp8Product(const Kernel& kernel, const Device& device) {
  return kernel.kind == Kernel::kMatmul && kernel.dtype.bytes() == 1 &&
         kernel.dtype.is_differentiable() && device.fp8_flop_per_second > 0;
}

double PeakOf(NumberFormat format, const Device& device) {
  if (format == NumberFormat::kHalf) return device.half_flop_per_second;
  return format == NumberFormat::kTf32 ? device.tf32_flop_per_second : device.float_flop_per_second;
}

struct Roofline {
  double arithmetic = 0, memory = 0;

  double BoundOf(const Kernel& kernel) const { return kernel.is_costly() ? arithmetic : memory; }
};

Roofline RooflineOf(const Kernel& kernel, NumberFormat format, const Device& device) {
  Roofline roofline{.memory = StreamSeconds(kernel.bytes, device)};
  if (!kernel.is_costly()) return roofline;
  const double efficiency =
      kernel.kind == Kernel::kAttention ? device.attention_efficiency : device.matmul_efficiency;
  // A causal mask saves the blocks above the diagonal.
  const double share = kernel.causal ? std::min(0.5 + 0.5 * kTile / kernel.depth, 1.0) : 1;
  roofline.arithmetic = share * kernel.flop / (PeakOf(format, device) * efficiency);
  return roofline;
}

// No CPU was measured. Its arithmetic is taken to be slower in short sums and with few outputs.
double CpuSeconds(const Kernel& kernel, Roofline roofline, const Device& device) {
  constexpr double kHalfDepth = 296, kHalfKeys = 920, kHalfWaves = 0.5;  // They halve the rate.
  if (kernel.kind == Kernel::kAttention) {
    roofline.arithmetic *= 1 + kHalfKeys / std::max<int64_t>(kernel.depth, 1);
  } else if (kernel.kind == Kernel::kMatmul && kernel.depth > 0) {
    const double waves =
        std::max<int64_t>(kernel.outputs, 1) / (kTile * kTile) / device.multiprocessors;
    roofline.arithmetic *= (1 + kHalfDepth / kernel.depth) * (1 + kHalfWaves / waves);
  }
  return std::max(roofline.arithmetic, roofline.memory);
}

// A device whose multiprocessors were left out gets as many for its bandwidth as an A100 has.
double Multiprocessors(const Device& device) {
  constexpr double kBytesPerSecondEach = 19e9;
  if (device.multiprocessors > 1) return device.multiprocessors;
  return std::max(device.memory_bytes_per_second / kBytesPerSecondEach, 1.0);
}

// The time of the kernel's arithmetic, or of its memory traffic if that is all it does.
std::optional<KernelTime> FromTable(const Kernel& kernel, NumberFormat format, const Device& device,
                                    const EfficiencyTable* table) {
  const EfficiencyTable::KernelKey key{kernel.family, format, kernel.is_backward};
  if (table == nullptr || !table->kernels.contains(key)) return std::nullopt;
  const Efficiency& entry = table->kernels.at(key);
  const WorkShape shape{.bytes = 1.0 * kernel.bytes,
                        .depth = 1.0 * kernel.depth,
                        .width = 1.0 * kernel.width,
                        .outputs = 1.0 * kernel.outputs};
  const double efficiency = entry.At(shape);
  const Device& measured = table->measured_on.device;
  const double excess =
      RooflineOf(kernel, format, measured).BoundOf(kernel) * std::max(1 / efficiency - 1, 0.0);
  // No product beats the data sheet. A convolution can, by Winograd's method.
  const bool is_product = kernel.kind == Kernel::kMatmul && !kernel.is_convolution();
  const double gain =
      std::clamp(efficiency, 1.0, is_product ? 1 / device.matmul_efficiency : HUGE_VAL);
  return KernelTime{RooflineOf(kernel, format, device).BoundOf(kernel) / gain +
                        excess * measured.multiprocessors / Multiprocessors(device),
                    entry.Covers(shape)};
}

// The time of its arithmetic in the measured kernel that it resembles, from any GPU's table. Only
// in 16 bits were tensor cores measured on several.
double SecondsOfLike(Kernel kernel, Family like, NumberFormat format, const Device& device,
                     const EfficiencyTable* table) {
  // Attention in float32 splits each number in TF32 parts, and takes several products.
  constexpr double kFloatAttentionSlowdown = 4;
  double slowdown = 1;
  if (format == NumberFormat::kTf32) {
    slowdown = device.half_flop_per_second / device.tf32_flop_per_second;
    format = NumberFormat::kHalf;
  } else if (format == NumberFormat::kFloat && kernel.kind == Kernel::kAttention) {
    slowdown = kFloatAttentionSlowdown;
    format = NumberFormat::kHalf;
  }
  kernel.family = like;
  kernel.is_backward &= kernel.kind == Kernel::kAttention;
  std::optional<KernelTime> time = FromTable(kernel, format, device, table);
  for (const EfficiencyTable& other : EfficiencyTables()) {
    if (!time) time = FromTable(kernel, format, device, &other);
  }
  return slowdown * time.value_or(KernelTime()).seconds;
}

double AssumedSeconds(const Kernel& kernel, NumberFormat format, double memory_seconds,
                      const Device& device, const EfficiencyTable* table) {
  const Assumption assumed = AssumptionFor(kernel);
  const double arithmetic =
      assumed.like ? assumed.slowdown * SecondsOfLike(kernel, *assumed.like, format, device, table)
                   : 0;
  const double items = kernel.is_costly() && !assumed.like
                           ? kernel.flop / 2.0
                           : 1.0 * kernel.bytes / kernel.dtype.bytes();
  return std::hypot(arithmetic, memory_seconds) + (assumed.traffic - 1) * memory_seconds +
         assumed.item_nanoseconds * 1e-9 * items / Multiprocessors(device);
}

}  // namespace

KernelTime TimeKernel(const Kernel& kernel, const Device& device, const EfficiencyTable* table) {
  if (IsFp8Product(kernel, device)) {
    // In published kernels, a large one reaches this much of a 16-bit one's share of its peak.
    constexpr double kFp8Efficiency = 0.85;
    Kernel wide = kernel;
    wide.dtype = DType::kBFloat16;
    wide.flop = std::llround(kernel.flop * device.half_flop_per_second /
                             (device.fp8_flop_per_second * kFp8Efficiency));
    return {TimeKernel(wide, device, table).seconds};
  }
  const NumberFormat format = FormatOf(kernel, device);
  const Roofline roofline = RooflineOf(kernel, format, device);
  if (device.type == DeviceType::kCpu) return {CpuSeconds(kernel, roofline, device)};
  if (kernel.is_costly() && kernel.depth == 0) {  // An operator's rule gives no shape.
    return {std::max(roofline.arithmetic, roofline.memory)};
  }
  std::optional<KernelTime> time = FromTable(kernel, format, device, table);
  if (!time) return {AssumedSeconds(kernel, format, roofline.memory, device, table)};
  // Arithmetic and memory traffic overlap in part.
  if (kernel.is_costly()) time->seconds = std::hypot(time->seconds, roofline.memory);
  return *time;
}

Kernel OnShare(Kernel kernel, double share) {
  // A loop gets fewer chunks before they get smaller.
  const double runs = std::exchange(kernel.runs, std::ceil(kernel.runs * share));
  share *= runs / std::max<int64_t>(kernel.runs, 1);
  // Tensors that 32 bits cannot index take a launch for each piece.
  constexpr double kPieceBytes = 0x1p32;
  const double pieces = std::max(kernel.bytes / kPieceBytes, 1.0);
  kernel.launches = std::ceil(kernel.launches * std::max(share, 1 / pieces));
  // A weight's gradient is a sum over the batch, and other products have it in their result.
  const bool sums_batch =
      kernel.kind == Kernel::kMatmul && 1.0 * kernel.depth * kernel.depth > kernel.outputs;
  for (int64_t* count : {&kernel.flop, &kernel.bytes, &kernel.extra_bytes,
                         sums_batch ? &kernel.depth : &kernel.outputs}) {
    if (*count > 0) *count = std::max<int64_t>(std::llround(std::min(*count * share, 0x1p62)), 1);
  }
  return kernel;
}

double PeakFlopPerSecond(const Kernel& kernel, const Device& device) {
  return PeakOf(FormatOf(kernel, device), device);
}

double StreamSeconds(double bytes, const Device& device) {
  return bytes / (device.memory_bytes_per_second * device.memory_efficiency);
}

}  // namespace meshplan

#include "core/runner/optimizers.h"

#include <algorithm>

#include "absl/log/check.h"
#include "core/base/checked.h"
#include "core/program/region.h"

// The optimizers have their default options. How many tensors a launch takes falls with the number
// of its lists, and with a scalar for each tensor (ATen's MultiTensorApply.cuh).

namespace meshplan {
namespace {

constexpr int64_t kFloatBytes = 4, kHalfBytes = 2;

int64_t WholeElements(const TrainedShard& shard) {
  return TensorType{.shape = shard.shape}.elements();
}

// The count of steps is a tensor on the host.
Update WithStepCount(Update update, DeviceType device) {
  if (device == DeviceType::kCpu) update.state.insert(update.state.begin(), kFloatBytes);
  return update;
}

// `torch.optim.AdamW`. On the CPU it computes `denominator = sqrt(variance) / correction`, and on
// CUDA it divides in place.
Update AdamW(const TrainedShard& shard, DeviceType device) {
  // mul_, lerp_, mul_, addcmul_, sqrt, div_, add_ and addcdiv_.
  static constexpr int kTensorsPerLaunch[] = {110, 64, 110, 48, 64, 96, 110, 48};
  const int64_t bytes = shard.bytes();
  Update update{.state = {bytes, bytes}, .temporaries = {bytes}, .moved_bytes = 20.0 * bytes};
  if (device == DeviceType::kCpu) {
    update.temporaries.push_back(bytes);
    update.lingers = true;
  } else {
    update.tensors_per_launch = kTensorsPerLaunch;
  }
  return WithStepCount(update, device);
}

// The same with `fused=True`, which counts its steps on the device.
Update FusedAdamW(const TrainedShard& shard, DeviceType /*device*/) {
  static constexpr int kTensorsPerLaunch[] = {36};
  return {.state = {kFloatBytes, shard.bytes(), shard.bytes()},
          .tensors_per_launch = kTensorsPerLaunch,
          .moved_bytes = 7.0 * shard.bytes()};
}

// torchao's `AdamW8bit`. A moment has a byte for each element, a scale for each block and a table
// of 256 numbers, unless its shard is small or no multiple of a block. The step is compiled, and
// holds both moments in float32.
Update AdamW8Bit(const TrainedShard& shard, DeviceType device) {
  constexpr int64_t kBlock = 256, kLeastElements = 4096;
  const int64_t count = shard.elements, wide = count * kFloatBytes;
  if (count < kLeastElements || count % kBlock != 0) {
    return WithStepCount({.state = {shard.bytes(), shard.bytes()},
                          .launches = 1,
                          .moved_bytes = 7.0 * shard.bytes()},
                         device);
  }
  const int64_t scales = wide / kBlock, table = 256 * kFloatBytes;
  return WithStepCount({.state = {count, scales, table, count, scales, table},
                        .temporaries = {wide, wide, scales, scales},
                        .launches = 3,
                        .moved_bytes = 3.0 * shard.bytes() + 4.0 * count + 4.0 * wide},
                       device);
}

// `torch.optim.Adafactor`. A matrix has a statistic for each row and each column. Every device has
// all of them, so it makes their whole product, and gathers the gradient for that.
Update Adafactor(const TrainedShard& shard, DeviceType device) {
  const int64_t bytes = shard.bytes(), item = shard.dtype.bytes();
  const int64_t whole = WholeElements(shard) * item;
  if (shard.shape.size() < 2 || whole == 0) {
    return WithStepCount({.state = {bytes},
                          .temporaries = {bytes, bytes},
                          .lingers = true,
                          .launches = 11,
                          .moved_bytes = 18.0 * bytes},
                         device);
  }
  Update update{.state = {whole / shard.shape.back(), whole / shard.shape.end()[-2]},
                .temporaries = {whole},
                .lingers = true,
                .launches = 19,
                .moved_bytes = 6.0 * bytes + 11.0 * whole};
  if (bytes < whole) {
    update.temporaries = {whole, whole, whole};
    update.gathered_bytes = whole;
  }
  return WithStepCount(update, device);
}

// `torch.optim.Muon`. Each of five rounds multiplies the update, in bfloat16, by its transpose,
// that square by itself, and the result by the update. Devices share the products and gather their
// factors, so each has room for all of them. AdamW takes what is no hidden matrix.
Update Muon(const TrainedShard& shard, DeviceType device) {
  if (!shard.is_hidden_matrix) return AdamW(shard, device);
  constexpr double kRounds = 5;
  const int64_t side = std::ranges::min(shard.shape), elements = WholeElements(shard);
  const int64_t matrix = elements * kHalfBytes, square = side * side * kHalfBytes;
  const double share = 1.0 * shard.elements / std::max<int64_t>(elements, 1);
  return {.state = {shard.bytes()},
          .temporaries = {shard.bytes(), matrix, square, square, matrix},
          .launches = 33,
          .moved_bytes = 12.0 * shard.bytes() + kRounds * share * 2 * (matrix + square),
          .half_flop = kRounds * share * 2 * side * (2.0 * elements + 1.0 * side * side),
          .gathered_bytes = share < 1 ? kRounds * (2 * matrix + square) : 0};
}

// `torch.optim.SGD`. Without momentum, it updates in place.
Update Sgd(const TrainedShard& shard, DeviceType /*device*/) {
  static constexpr int kTensorsPerLaunch[] = {64};
  return {.tensors_per_launch = kTensorsPerLaunch, .moved_bytes = 3.0 * shard.bytes()};
}

// The same with a momentum: mul_, add_ and add_.
Update SgdWithMomentum(const TrainedShard& shard, DeviceType /*device*/) {
  static constexpr int kTensorsPerLaunch[] = {110, 64, 64};
  return {.state = {shard.bytes()},
          .tensors_per_launch = kTensorsPerLaunch,
          .moved_bytes = 8.0 * shard.bytes()};
}

constexpr Optimizer kOptimizers[] = {
    {.name = "adamw", .update = AdamW, .has_setting = true},
    {.name = "adamw-fused", .update = FusedAdamW, .has_setting = true},
    {.name = "adamw-8bit", .update = AdamW8Bit},
    {.name = "adafactor", .update = Adafactor, .is_elementwise = false},
    {.name = "muon", .update = Muon, .is_elementwise = false},
    {.name = "sgd", .update = Sgd, .has_setting = true},
    {.name = "sgd-momentum", .update = SgdWithMomentum},
    {.name = "none",
     .update = [](const TrainedShard&, DeviceType) { return Update(); },
     .has_setting = true},
};

}  // namespace

int64_t HostBytes(const TrainedShard& shard, bool is_trained, Optimizer optimizer) {
  const int64_t pinned = PinnedBytes(shard.bytes());
  if (!is_trained) return pinned;
  return CheckedSum(pinned, pinned, optimizer.update(shard, DeviceType::kCpu).state_bytes());
}

absl::Span<const Optimizer> Optimizers() { return kOptimizers; }

Optimizer OptimizerNamed(std::string_view name) {
  const auto* const found = std::ranges::find(kOptimizers, name, &Optimizer::name);
  CHECK(found != std::end(kOptimizers)) << name;
  return *found;
}

}  // namespace meshplan

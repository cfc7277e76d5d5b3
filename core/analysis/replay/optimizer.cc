#include "core/analysis/replay/optimizer.h"

#include <algorithm>
#include <vector>

#include "core/analysis/checked.h"

namespace meshplan {
namespace {

// The CPU's loop computes `denominator = sqrt(variance) / correction` for one parameter at a time,
// while the previous one's is still held. Its step counters are tensors on the device.
OptimizerMemory LoopAdamW(absl::Span<const TrainedShard> shards) {
  OptimizerMemory memory;
  int64_t previous = 0;
  for (const auto& [dtype, bytes] : shards) {
    memory.state_bytes = CheckedSum(memory.state_bytes, bytes, bytes, DType::kFloat32.bytes());
    memory.step_bytes = std::max(memory.step_bytes, CheckedSum(previous, bytes, bytes));
    previous = bytes;
  }
  return memory;
}

// CUDA's foreach kernels take the square roots of all parameters of a dtype at once, while the
// previous dtype's are still held.
OptimizerMemory ForeachAdamW(absl::Span<const TrainedShard> shards) {
  std::vector<TrainedShard> totals;
  for (const TrainedShard& shard : shards) {
    auto total = std::ranges::find(totals, shard.dtype, &TrainedShard::dtype);
    if (total == totals.end()) total = totals.insert(total, {shard.dtype});
    total->bytes = CheckedSum(total->bytes, shard.bytes);
  }
  OptimizerMemory memory;
  int64_t previous = 0;
  for (const auto& [dtype, bytes] : totals) {
    memory.state_bytes = CheckedSum(memory.state_bytes, bytes, bytes);
    memory.step_bytes = std::max(memory.step_bytes, previous + bytes);
    previous = bytes;
  }
  return memory;
}

}  // namespace

OptimizerMemory MemoryOf(Optimizer optimizer, absl::Span<const TrainedShard> shards,
                         DeviceType device) {
  if (optimizer != Optimizer::kAdamW) return {};  // SGD without momentum updates in place.
  return device == DeviceType::kCpu ? LoopAdamW(shards) : ForeachAdamW(shards);
}

}  // namespace meshplan

#include "core/memory/optimizer.h"

#include <algorithm>
#include <utility>

namespace meshplan {

OptimizerMemory::OptimizerMemory(Optimizer optimizer, std::vector<TrainedShard> shards,
                                 DeviceType device, Memory& memory)
    : device_(device), memory_(memory) {
  // SGD without momentum updates in place.
  if (optimizer == Optimizer::kAdamW) shards_ = std::move(shards);
}

void OptimizerMemory::MakeState() {
  if (!state_.empty()) return;
  for (const TrainedShard& shard : shards_) {
    // The count of steps is a tensor on the host.
    if (device_ == DeviceType::kCpu) state_.push_back(Allocate(DType::kFloat32.bytes()));
    state_.push_back(Allocate(shard.bytes));
    state_.push_back(Allocate(shard.bytes));
  }
}

void OptimizerMemory::Step() {
  MakeState();
  device_ == DeviceType::kCpu ? StepInLoop() : StepAllAtOnce();
}

// The CPU's loop computes `denominator = sqrt(variance) / correction` for one parameter at a time,
// while the previous one's is still held.
void OptimizerMemory::StepInLoop() {
  Memory::Block denominator;
  for (const TrainedShard& shard : shards_) {
    const Memory::Block root = Allocate(shard.bytes);
    denominator = Allocate(shard.bytes);
  }
}

// CUDA's foreach kernels take the square roots of all parameters of a dtype at once, while the
// previous dtype's are still held.
void OptimizerMemory::StepAllAtOnce() {
  std::vector<DType> done;
  std::vector<Memory::Block> previous;
  for (const TrainedShard& first : shards_) {
    if (std::ranges::count(done, first.dtype) > 0) continue;
    done.push_back(first.dtype);
    std::vector<Memory::Block> roots;
    for (const TrainedShard& shard : shards_) {
      if (shard.dtype == first.dtype) roots.push_back(Allocate(shard.bytes));
    }
    previous = std::move(roots);
  }
}

Memory::Block OptimizerMemory::Allocate(int64_t bytes) {
  return memory_.Allocate(bytes, &MemoryByKind::optimizer_bytes);
}

}  // namespace meshplan

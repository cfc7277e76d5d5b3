#include "core/memory/optimizer.h"

#include <algorithm>
#include <utility>

namespace meshplan {

OptimizerMemory::OptimizerMemory(Optimizer optimizer, const std::vector<TrainedShard>& shards,
                                 DeviceType device, Memory& memory)
    : memory_(memory) {
  updates_.reserve(shards.size());
  for (const TrainedShard& shard : shards) {
    updates_.emplace_back(shard.dtype, optimizer.update(shard, device));
  }
}

void OptimizerMemory::MakeState() {
  if (!state_.empty()) return;
  for (const auto& [dtype, update] : updates_) {
    for (int64_t bytes : update.state) state_.push_back(Allocate(bytes));
  }
}

void OptimizerMemory::Step() {
  MakeState();
  StepInLoop();
  StepAllAtOnce();
}

void OptimizerMemory::StepInLoop() {
  Memory::Block lingering;
  for (const auto& [dtype, update] : updates_) {
    if (update.is_foreach()) continue;
    if (!update.lingers) lingering = {};
    std::vector<Memory::Block> temporaries;
    for (int64_t bytes : update.temporaries) temporaries.push_back(Allocate(bytes));
    if (update.lingers) lingering = std::move(temporaries.back());
  }
}

// Those of one dtype are made while the previous dtype's are still held.
void OptimizerMemory::StepAllAtOnce() {
  std::vector<DType> done;
  std::vector<Memory::Block> previous;
  for (const auto& [first_dtype, first] : updates_) {
    if (!first.is_foreach() || std::ranges::count(done, first_dtype) > 0) continue;
    done.push_back(first_dtype);
    std::vector<Memory::Block> temporaries;
    for (const auto& [dtype, update] : updates_) {
      if (dtype != first_dtype || !update.is_foreach()) continue;
      for (int64_t bytes : update.temporaries) temporaries.push_back(Allocate(bytes));
    }
    previous = std::move(temporaries);
  }
}

Memory::Block OptimizerMemory::Allocate(int64_t bytes) {
  return memory_.Allocate(bytes, &MemoryByKind::optimizer_bytes);
}

}  // namespace meshplan

// A model of what the optimizer allocates: its state, and the temporaries of its step.

#ifndef MESHPLAN_CORE_MEMORY_OPTIMIZER_H_
#define MESHPLAN_CORE_MEMORY_OPTIMIZER_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "core/memory/memory.h"
#include "core/runner/optimizers.h"

namespace meshplan {

// Allocates and frees as the optimizer does, given the parameters in this order. It refers to
// `memory`.
class OptimizerMemory {
 public:
  OptimizerMemory(Optimizer optimizer, const std::vector<TrainedShard>& shards, DeviceType device,
                  Memory& memory);

  // What the first step does first. The state then stays.
  void MakeState();
  void Step();

 private:
  void StepInLoop();
  void StepAllAtOnce();
  Memory::Block Allocate(int64_t bytes);

  std::vector<std::pair<DType, Update>> updates_;
  Memory& memory_;
  std::vector<Memory::Block> state_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MEMORY_OPTIMIZER_H_

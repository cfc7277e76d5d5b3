// A model of what the optimizer allocates: its state, and the temporaries of its step.

#ifndef MESHPLAN_CORE_MEMORY_OPTIMIZER_H_
#define MESHPLAN_CORE_MEMORY_OPTIMIZER_H_

#include <cstdint>
#include <vector>

#include "core/graph/tensor_type.h"
#include "core/memory/memory.h"

namespace meshplan {

// A device's part of a parameter that has a gradient.
struct TrainedShard {
  DType dtype;
  int64_t bytes = 0;
};

// Allocates and frees as `torch.optim` does with its default options, given the parameters in this
// order. It refers to `memory`.
class OptimizerMemory {
 public:
  OptimizerMemory(Optimizer optimizer, std::vector<TrainedShard> shards, DeviceType device,
                  Memory& memory);

  // What the first step does first. The state then stays.
  void MakeState();
  void Step();

 private:
  void StepInLoop();
  void StepAllAtOnce();
  Memory::Block Allocate(int64_t bytes);

  std::vector<TrainedShard> shards_;  // Those that have a state.
  DeviceType device_;
  Memory& memory_;
  std::vector<Memory::Block> state_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MEMORY_OPTIMIZER_H_

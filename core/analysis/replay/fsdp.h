#ifndef MESHPLAN_CORE_ANALYSIS_REPLAY_FSDP_H_
#define MESHPLAN_CORE_ANALYSIS_REPLAY_FSDP_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "core/analysis/fake_device.h"
#include "core/analysis/memory.h"
#include "core/graph/program.h"

namespace meshplan {

// The bytes that a device stores of a parameter whose rows are cut into `shards` padded parts.
int64_t ShardBytes(const at::Tensor& parameter, int64_t shards);

// Allocates and frees as FSDP2 (torch.distributed.fsdp._fully_shard) does for a program's groups in
// one step. Its methods are FSDP2's hooks, and register those of backward with autograd.
class Fsdp {
 public:
  // `parameters` are the program's as its segments see them. Those in groups must be uncounted:
  // this class counts their bytes, stored and gathered.
  Fsdp(const Program& program, absl::Span<const at::Tensor> parameters, FakeDevice& device);

  // Gathers. It replaces those of `inputs` whose gradients will start the group's reduction.
  void PreForward(int group, absl::Span<at::Tensor* const> inputs);

  // It replaces those of `outputs` that are views of the group's parameters.
  void PostForward(int group, std::vector<at::Tensor>& outputs);

  // For a recomputation: gathers a group if it is not gathered, and returns whether it did.
  bool Regather(int group);
  void Reshard(int group) { units_[group].gathered = {}; }

  void FinishForward() { last_received_ = {}; }
  void FinishBackward();

 private:
  struct Unit {
    std::vector<at::Tensor> parameters;
    int64_t shards = 1;
    bool hold = false;
    Memory::Block stored, gradients;
    Memory::Block received;    // An all-gather's flat output.
    Memory::Block gathered;    // The parameters, copied out of it.
    Unit* previous = nullptr;  // The one whose forward ended just before.
    bool began_backward = false, is_reduced = false;
  };

  void StartGather(Unit& unit);
  Memory::Block FinishGather(Unit& unit);
  void PreBackward(Unit& unit);
  void PostBackward(Unit& unit);
  Memory::Block Buffer(int64_t bytes);

  const Program& program_;
  FakeDevice& device_;
  std::vector<Unit> units_;  // By group.
  Unit* last_forward_ = nullptr;
  // FSDP2 keeps each until the next of its kind, so that copies overlap with collectives.
  Memory::Block last_received_, last_sent_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_ANALYSIS_REPLAY_FSDP_H_

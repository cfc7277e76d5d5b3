// A model of what FSDP2 allocates and frees, and on which stream. It must keep FSDP2's own order,
// which tests hold against the real allocator.

#ifndef MESHPLAN_CORE_MEMORY_FSDP_H_
#define MESHPLAN_CORE_MEMORY_FSDP_H_

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/memory/memory.h"
#include "core/program/program.h"

namespace meshplan {

// Those of a stage's groups that are units of FSDP2.
std::vector<int> UnitsOf(const Program& program, const Stage& stage);

// Allocates and frees as one root of FSDP2 (torch.distributed.fsdp._fully_shard) does for a stage's
// groups: stored and gathered parameters, and gradients. Most of its methods are FSDP2's hooks.
class Fsdp {
 public:
  // It refers to `memory`.
  Fsdp(const Program& program, const Stage& stage, DeviceType device, Memory& memory);

  void GatherAhead(int group);  // Outside any pass.
  void PreForward(int group);
  void PostForward(int group);
  void FinishForward() { last_received_ = {}; }

  // For a recomputation: gathers a group if it is not gathered, and returns whether it did.
  // `Release` undoes that.
  bool Regather(int group);
  void Release(int group);

  void PreBackward(int group);
  void PostBackward(int group, const Action& action);
  void FinishBackward(const Action& action);
  // Adds a group's new gradients to those that wait for a later reduction, in that one's dtype.
  void SetAside(int group);

  // Stores a gradient for each of these parameters that it has, as a step leaves them.
  void MakeGradients(const std::set<int>& parameters);
  void DropGradients();

  // Where autograd stores the gradient of a gathered parameter. Null for one in no group.
  Memory::Block* Gradient(int parameter);

 private:
  struct Member {
    int parameter = 0;
    int64_t elements = 0, shard_elements = 0;
    bool gathers_fp8 = false;
    Memory::Block gradient;
    Memory::Block sum;  // Of earlier gradients, if they are reduced in another dtype.
  };

  struct Unit {
    Storage storage;
    int64_t shards = 1;
    DType stored_dtype, compute_dtype, reduce_dtype;
    std::vector<Member> members;
    int64_t shard_elements = 0;

    Memory::Block stored, gradients;
    Memory::Block received;               // An all-gather's flat output.
    std::vector<Memory::Block> gathered;  // The parameters, copied out of it.
    Memory::Block partial;                // Gradients that wait for their sum over the replicas.
    Memory::Block summed;                 // That sum, if it is then cast.
    std::vector<size_t> positions;  // In `forward_order_`, of forwards that backward has not met.
    // The groups that it prefetches in forward and in backward. Without any, FSDP2 chooses.
    std::vector<int> ahead, behind;
    bool is_borrowed = false, began_backward = false, ended_backward = false;
  };

  void ListPrefetches(const Program& program, const Stage& stage);
  void StartGather(Unit& unit, Stream stream = Stream::kAllGather);
  void AddToSums(Unit& unit);
  void StartSums(Unit& unit);
  Memory::Block FinishGather(Unit& unit);
  void Reduce(Unit& unit, bool is_last);
  void CopyIn(const Unit& unit, const std::vector<Member*>& members);
  Memory::Block Buffer(int64_t elements, DType dtype,
                       Memory::Kind kind = &MemoryByKind::gathered_bytes,
                       Stream stream = Stream::kCompute);

  DeviceType device_;
  Memory& memory_;
  std::vector<int> groups_;
  std::map<int, Unit> units_;                  // By group.
  absl::flat_hash_map<int, Member*> members_;  // By parameter.
  std::vector<Unit*> forward_order_;           // As forwards ended, since the last backward.
  // FSDP2 keeps each until the next of its kind, so that copies overlap with collectives.
  Memory::Block last_received_, last_sent_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MEMORY_FSDP_H_

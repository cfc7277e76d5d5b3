// The memory of one mesh's parameters: as they are stored, gathered or cast, and their gradients.
// It differs between micro-batches, so a pass only notes the moments at which it may change, and
// these classes act on them.

#ifndef MESHPLAN_CORE_MEMORY_PARAMETERS_H_
#define MESHPLAN_CORE_MEMORY_PARAMETERS_H_

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "core/memory/fsdp.h"
#include "core/memory/memory.h"
#include "core/memory/optimizer.h"
#include "core/memory/pass_events.h"
#include "core/program/program.h"

namespace meshplan {

// For each parameter that a mesh stores, its storage if FSDP2 has it, and else null.
using StoredParameters = std::map<int, const Storage*>;

// By mesh. The first has those that nothing reads.
std::vector<StoredParameters> ParametersByMesh(const Program& program);

class ParameterMemory {
 public:
  // Allocates what is stored. It refers to `program` and `memory`.
  ParameterMemory(const Program& program, const StepTimeline& timeline, int mesh,
                  const StoredParameters& stored, DeviceType device, Memory& memory);

  // The optimizer of the device's parameters. It refers to the same memory.
  OptimizerMemory MakeOptimizer(Optimizer optimizer) const;
  // Of the parameters that are stored on the host.
  int64_t HostBytes(Optimizer optimizer) const;

  // Does what an event other than kGradient means for this micro-batch. Returns whether it has
  // gathered a group for a recomputation.
  bool Handle(const PassEvent& event, const Action& action);

  // For an action of kind kGather or kReduce.
  void GatherOrReduce(const Action& action);

  // Whether the next gradient of a parameter stays as it is, rather than being added or cast.
  bool StoresGradient(int stage, int parameter);
  // It calls `computed` for the gradient's block if it stores or casts that.
  void TakeGradient(int stage, int parameter, absl::FunctionRef<Memory::Block()> computed);

  // Stores the gradients that a step leaves.
  void MakeGradients();
  // `optimizer.zero_grad()`.
  void DropGradients();

 private:
  using Blocks = absl::flat_hash_map<int, Memory::Block>;  // By parameter.

  void Cast(const ParameterGroup& group, Blocks& casts);
  void EndCasts(int stage);
  bool IsFetched(int stage, int parameter);
  Memory::Block& GradientOf(int stage, int parameter);
  int64_t ArrivalBytes() const;
  TensorType LocalTypeOf(int parameter) const;

  const Program& program_;
  const DeviceType device_;
  Memory& memory_;
  std::set<int> with_gradient_;
  std::vector<TrainedShard> trained_;    // On the device, in the program's order.
  std::map<int, TrainedShard> on_host_;  // By parameter.
  std::map<int, Fsdp> roots_;            // By stage.
  std::map<int, Blocks> casts_;          // By stage.
  Blocks stored_, gradients_;            // Of the parameters that FSDP2 does not have.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MEMORY_PARAMETERS_H_

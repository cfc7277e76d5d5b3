// A layout is what the search has chosen, in the terms that lowering reads.

#ifndef MESHPLAN_CORE_LOWERING_LAYOUT_H_
#define MESHPLAN_CORE_LOWERING_LAYOUT_H_

#include <optional>
#include <set>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "core/model/model.h"
#include "core/program/program.h"
#include "core/program/schedules.h"
#include "core/sharding/rules/rules.h"
#include "core/sharding/strategy.h"

namespace meshplan {

// How far traffic is moved beside the kernels.
struct Overlap {
  int slices = 1;          // Nodes beside a collective take their tokens in so many.
  int prefetch_depth = 1;  // As in a program.
};

// Every choice that makes a program of a model.
struct Layout {
  Mesh mesh;
  // By NodeId, for the searched nodes. They must outlive the layout. Nodes that point to the same
  // one differ only in their names and in which values they read.
  std::vector<const Strategy*> strategies;
  // The placement that a value's producer converts to, once, and that its readers convert from.
  // Parameters and the outputs of segments have one. Others need none: they stay as they are made.
  absl::flat_hash_map<ValueId, Placement> shared;
  // For each parameter that is read. Its axes are those on which the parameter is kBroadcast.
  absl::flat_hash_map<ValueId, Storage> storage;
  std::set<ValueId> gathered_in_fp8;  // Parameters.
  // By NodeId. Each region holds a searched node. One may begin or end inside a segment, unless a
  // parameter that is gathered for that segment is in use on both sides.
  Checkpoints checkpoints;

  // The segments at which the stages after the first begin, and the meshes that run the stages.
  std::vector<int> cuts;
  int meshes = 1;
  const PipelineSchedule* schedule = &DefaultSchedule();
  // The segments that continue the one before, so that FSDP2 has fewer and larger units.
  std::set<int> joined;
  Overlap overlap;
  // As in the program.
  std::vector<int64_t> idle_bytes;
  bool overlaps_offload = false;

  // Whether all that read a parameter are linear layers that multiply it in float8, as it is
  // placed.
  bool MultipliesInFp8(ValueId parameter, const Model& model) const {
    return model.type(parameter).rank() == 2 &&
           absl::c_all_of(model.readers[parameter], [&](NodeId id) {
             return strategies[id]->implementation == kInFp8 &&
                    model.graph.nodes[id].Operands()[0] != parameter &&
                    strategies[id]->operands[1] == shared.at(parameter);
           });
  }

  // That in which a searched value's readers find it.
  Placement PlacementOf(ValueId value, const Model& model) const {
    const std::optional<NodeId> maker = model.producers[value];
    if (maker && absl::c_linear_search(model.graph.outputs, value)) return Placement(mesh.size());
    if (const auto found = shared.find(value); found != shared.end()) return found->second;
    if (!maker) return Placement(mesh.size());
    const std::vector<ValueId>& outputs = model.graph.nodes[*maker].outputs;
    return strategies[*maker]->outputs[absl::c_find(outputs, value) - outputs.begin()];
  }
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_LOWERING_LAYOUT_H_

// Lowering turns the search's choices into a program. It chooses nothing itself, so equal layouts
// give equal programs.

#ifndef MESHPLAN_CORE_LOWERING_LOWERING_H_
#define MESHPLAN_CORE_LOWERING_LOWERING_H_

#include <set>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/lowering/schedules.h"
#include "core/model/model.h"
#include "core/program/program.h"
#include "core/sharding/strategy.h"

namespace meshplan {

// Every choice that makes a program of a model.
struct Layout {
  Mesh mesh;
  // By NodeId, for the searched nodes. They must outlive the layout.
  std::vector<const Strategy*> strategies;
  // The placement that a value's producer converts to, once, and that its readers convert from.
  // Parameters and the outputs of segments have one. Others need none: they stay as they are made.
  absl::flat_hash_map<ValueId, Placement> shared;
  // For each parameter that is read. Its axes are those on which the parameter is kBroadcast.
  absl::flat_hash_map<ValueId, Storage> storage;
  // By NodeId. Each region holds a searched node. One may begin or end inside a segment, unless a
  // parameter that is gathered for that segment is in use on both sides.
  Checkpoints checkpoints;

  // The segments at which the stages after the first begin, and the meshes that run the stages.
  std::vector<int> cuts;
  int meshes = 1;
  const PipelineSchedule* schedule = &DefaultSchedule();
  // The segments that continue the one before, so that FSDP2 has fewer and larger units.
  std::set<int> joined;
  // As in the program.
  std::vector<int64_t> idle_bytes;
  bool overlaps_offload = false;
};

// The program's segments are the model's, joined, and cut wherever a region begins or ends.
Program Lower(const Model& model, const Layout& layout);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_LOWERING_LOWERING_H_

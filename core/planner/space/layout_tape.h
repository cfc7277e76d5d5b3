// Translates between a model and the searches for regions: a recorded step to a `Tape`, and regions
// on the tape to regions of nodes.

#ifndef MESHPLAN_CORE_PLANNER_SPACE_LAYOUT_TAPE_H_
#define MESHPLAN_CORE_PLANNER_SPACE_LAYOUT_TAPE_H_

#include <cstdint>

#include "core/cluster/timing.h"
#include "core/lowering/lowering.h"
#include "core/planner/constraints/pins.h"
#include "core/recompute/tape.h"

namespace meshplan {

// How much one device may offload. Pins alone need no stated memory.
int64_t HostBudget(const Cluster& cluster);

// The tape of a layout without regions, from its recording. Its steps are the searched nodes.
Tape TapeOf(const Model& model, const Layout& layout, const Pins& pins, const Recording& recording,
            const Timing& timing);

// From the steps of such a tape to NodeIds.
Checkpoints ByNode(Checkpoints checkpoints, const Model& model);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SPACE_LAYOUT_TAPE_H_

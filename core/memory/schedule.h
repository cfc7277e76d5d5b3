// The order of a mesh's passes.

#ifndef MESHPLAN_CORE_MEMORY_SCHEDULE_H_
#define MESHPLAN_CORE_MEMORY_SCHEDULE_H_

#include <vector>

#include "core/program/program.h"

namespace meshplan {

// One thing that a mesh does in a step.
struct StepAction {
  int stage = 0;
  bool is_backward = false;
  int micro_batch = 0;
  bool is_last = false;  // Of the micro-batches.
  // It only receives the pass's input. The pass itself is a later action.
  bool only_receives = false;

  bool is_first() const { return micro_batch == 0; }
};

// The actions of one mesh, in the order of the client's `_apply/schedules.py`, as if the step
// had at most `most` micro-batches. In a pipeline, that is a multiple of the meshes.
std::vector<StepAction> ActionsOf(const Program& program, int mesh, int most);

// The same without the micro-batches that would only repeat the live bytes of the steady state.
std::vector<StepAction> DistinctActionsOf(const Program& program, int mesh);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MEMORY_SCHEDULE_H_

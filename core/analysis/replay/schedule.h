#ifndef MESHPLAN_CORE_ANALYSIS_REPLAY_SCHEDULE_H_
#define MESHPLAN_CORE_ANALYSIS_REPLAY_SCHEDULE_H_

#include <vector>

#include "core/graph/program.h"

namespace meshplan {

// One thing that a mesh does in a step.
struct StepAction {
  int stage = 0;
  bool is_backward = false;
  bool is_first = false, is_last = false;  // Of the micro-batches.
  // It only receives the pass's input. The pass itself is a later action.
  bool only_receives = false;
};

// The actions of one mesh, in the order of torch.distributed.pipelining's schedules. Micro-batches
// that would only repeat the steady state are left out.
std::vector<StepAction> ActionsOf(const Program& program, int mesh);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_ANALYSIS_REPLAY_SCHEDULE_H_

#ifndef MESHPLAN_CORE_ANALYSIS_REPLAY_ACCOUNT_H_
#define MESHPLAN_CORE_ANALYSIS_REPLAY_ACCOUNT_H_

#include "core/analysis/replay/timeline.h"
#include "core/graph/program.h"
#include "core/graph/runner.h"

namespace meshplan {

// Plays the whole step of each mesh: its stages' passes in the order of the schedule, with what
// FSDP2 and the optimizer hold. That is only arithmetic, so micro-batches cost next to nothing.
// It fills in the recording's peaks, and what is gathered again. Throws if a size overflows.
void AccountForStep(const Program& program, const StepTimeline& timeline, Optimizer optimizer,
                    DeviceType device, Recording& recording);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_ANALYSIS_REPLAY_ACCOUNT_H_

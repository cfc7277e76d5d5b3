// Every allocation and free of a job, from the start until its steps repeat. Where a block lies
// depends on all that came before, so the account of live bytes cannot tell what is reserved.

#ifndef MESHPLAN_CORE_ANALYSIS_REPLAY_JOB_EVENTS_H_
#define MESHPLAN_CORE_ANALYSIS_REPLAY_JOB_EVENTS_H_

#include <vector>

#include "core/analysis/memory_event.h"
#include "core/analysis/replay/parameters.h"
#include "core/analysis/replay/timeline.h"
#include "core/graph/program.h"
#include "core/graph/runner.h"

namespace meshplan {

// On the first device of a mesh. The timeline must have its blocks. Throws if a size overflows.
std::vector<MemoryEvent> JobEvents(const Program& program, const StepTimeline& timeline, int mesh,
                                   const StoredParameters& stored, Optimizer optimizer,
                                   DeviceType device);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_ANALYSIS_REPLAY_JOB_EVENTS_H_

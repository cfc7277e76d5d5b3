// The reader of a replay's events that gives live bytes: the peak of each mesh, of each segment and
// of the update.

#ifndef MESHPLAN_CORE_MEMORY_LIVE_BYTES_H_
#define MESHPLAN_CORE_MEMORY_LIVE_BYTES_H_

#include "core/memory/pass_events.h"
#include "core/program/program.h"

namespace meshplan {

// Plays the whole step of each mesh: its stages' passes in the order of the schedule, with what
// FSDP2 and the optimizer hold. That is only arithmetic, so micro-batches cost next to nothing.
// It fills in the recording's peaks, and what is gathered again. Throws if a size overflows.
void CountLiveBytes(const Program& program, const StepTimeline& timeline, Optimizer optimizer,
                    DeviceType device, Recording& recording);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MEMORY_LIVE_BYTES_H_

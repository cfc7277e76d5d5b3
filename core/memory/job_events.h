// Every allocation and free of a job, from the start until its steps repeat. Where a block lies
// depends on all that came before, so the account of live bytes cannot tell what is reserved.

#ifndef MESHPLAN_CORE_MEMORY_JOB_EVENTS_H_
#define MESHPLAN_CORE_MEMORY_JOB_EVENTS_H_

#include "core/memory/caching_allocator.h"
#include "core/memory/parameters.h"
#include "core/memory/pass_events.h"
#include "core/program/program.h"

namespace meshplan {

// Plays those of the first device of a mesh. The timeline must have its blocks. Throws if a size
// overflows.
void PlayJob(const Program& program, const StepTimeline& timeline, int mesh,
             const StoredParameters& stored, Optimizer optimizer, DeviceType device,
             CachingAllocator& allocator);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MEMORY_JOB_EVENTS_H_

// The reader of a program's actions that gives the time of its pipeline, bubbles included. Each
// mesh runs its passes in order, and a pass starts once the mesh is free and the pass that makes
// its input has ended. Two stages, of which the second is the slower, with two micro-batches:
//
//     mesh 0    Fa Fb .  .  .  Ba .  .  .  Bb
//     mesh 1    .  Fa-Fa Ba-Ba Fb-Fb Bb-Bb .

#ifndef MESHPLAN_CORE_PLANNER_COST_SCHEDULE_TIME_H_
#define MESHPLAN_CORE_PLANNER_COST_SCHEDULE_TIME_H_

#include "absl/types/span.h"
#include "core/program/program.h"

namespace meshplan {

// For one micro-batch. Backward includes what runs again.
struct PassSeconds {
  double forward = 0, backward = 0;

  double total() const { return forward + backward; }
};

// When the last pass ends. `stages` has the times of each, with its sends.
double ScheduleSeconds(const Schedule& schedule, absl::Span<const PassSeconds> stages);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_COST_SCHEDULE_TIME_H_

// The reader of a program's actions that gives the time of its step. Each mesh has a clock for its
// host and one for its device, and runs its actions in order. The device waits whenever the host
// has not queued enough, and for a transfer that it needs. A transfer starts when both meshes have
// reached their exchanges. Two stages, of which the second is the slower, with two micro-batches:
//
//     mesh 0    Fa Fb .  .  .  Ba .  .  .  Bb
//     mesh 1    .  Fa-Fa Ba-Ba Fb-Fb Bb-Bb .
//
// The meshes share the loss before any of them updates its weights.

#ifndef MESHPLAN_CORE_PLANNER_COST_STEP_TIME_H_
#define MESHPLAN_CORE_PLANNER_COST_STEP_TIME_H_

#include <vector>

#include "core/plan/plan.h"
#include "core/planner/cost/action_time.h"
#include "core/program/program.h"

namespace meshplan {

// Of the busiest mesh, whose waits make it last the whole step.
struct StepTime {
  TimeByKind by_kind;
  HostWork host;
};

StepTime TimeStep(const Schedule& schedule, const TimedActions& timed);

// When each part of that step runs. A long step has only its first micro-batches, and only the
// first and the last have their segments.
std::vector<Activity> ActivitiesOf(const Schedule& schedule, const TimedActions& timed);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_COST_STEP_TIME_H_

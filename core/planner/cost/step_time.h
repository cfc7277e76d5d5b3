// The time of a step, from the kernels and collectives of its replay. It adds what the replay
// leaves out: the parameters' traffic as far as it does not overlap, the optimizer, the waits for
// the host, and those for other meshes. The kinds of time are those of the busiest mesh, in
// seconds.

#ifndef MESHPLAN_CORE_PLANNER_COST_STEP_TIME_H_
#define MESHPLAN_CORE_PLANNER_COST_STEP_TIME_H_

#include <vector>

#include "core/cluster/timing.h"
#include "core/plan/plan.h"
#include "core/planner/cost/host_time.h"
#include "core/planner/cost/schedule_time.h"
#include "core/program/program.h"

namespace meshplan {

struct StepTime {
  TimeByKind by_kind;
  HostWork host;                    // Of the busiest mesh.
  std::vector<PassSeconds> stages;  // In the steady state, with traffic, sends and launches.
};

StepTime TimeStep(const Program& program, const Replay& replay, Optimizer optimizer,
                  const Timing& timing);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_COST_STEP_TIME_H_

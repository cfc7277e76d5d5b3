// The time of a step.

#ifndef MESHPLAN_CORE_PLANNER_COST_STEP_TIME_H_
#define MESHPLAN_CORE_PLANNER_COST_STEP_TIME_H_

#include <cstdint>
#include <vector>

#include "core/cluster/timing.h"
#include "core/plan/plan.h"
#include "core/planner/cost/host_time.h"
#include "core/program/program.h"

namespace meshplan {

struct StepTime {
  TimeByKind by_kind;
  HostWork host;  // Of the busiest mesh.
};

// The time of a step, from the kernels and collectives of its replay.
StepTime TimeStep(const Program& program, const Replay& replay, Optimizer optimizer,
                  const Timing& timing);

// Without the names of modules. A program without a pipeline has none.
std::vector<StageSummary> StageSummaries(const Program& program, const Replay& replay,
                                         const Timing& timing);

// The parts of that time that rest on measurements, and the part that is outside all of them.
TimeByOrigin StepOrigins(const Program& program, const Replay& replay, const Timing& timing);

// Without the names of modules.
std::vector<Period> Timeline(const Replay& replay, const TimeByKind& step, const Timing& timing);

// Of the matmuls and attentions that run again.
int64_t RecomputeFlop(const Program& program, const Replay& replay);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_COST_STEP_TIME_H_

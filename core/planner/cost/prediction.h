// Gathers all that a plan predicts from one replay of its program, so that its memory, its time and
// its timeline agree.

#ifndef MESHPLAN_CORE_PLANNER_COST_PREDICTION_H_
#define MESHPLAN_CORE_PLANNER_COST_PREDICTION_H_

#include "core/cluster/timing.h"
#include "core/plan/plan.h"
#include "core/program/program.h"
#include "core/runner/replay.h"

namespace meshplan {

// It leaves out the names of modules, which a program does not have.
Prediction Predict(const Program& program, Replay replay, Optimizer optimizer,
                   const Timing& timing);

// The share of the step's time that depends on each class of work: by how much the step grows with
// that class. They add up to 1, unless the step takes no time.
ByWork SharesOfWork(const Program& program, const Replay& replay, Optimizer optimizer,
                    const Timing& timing);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_COST_PREDICTION_H_

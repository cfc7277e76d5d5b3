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

// Adds what only a winner is worth, from the replay of the plan's program: its activities, its time
// by class of work and its reserved bytes.
void DetailStep(const Replay& replay, Optimizer optimizer, const Timing& timing, Plan& plan);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_COST_PREDICTION_H_

// The presolve step for the limit on memory.

#ifndef MESHPLAN_SERVER_SOLVE_MODEL_MOMENTS_H_
#define MESHPLAN_SERVER_SOLVE_MODEL_MOMENTS_H_

#include "absl/time/time.h"
#include "server/solve/model/model.h"

namespace meshplan::strategies {

// Drops moments that fit whenever another does, and renumbers the rest. Where layers choose alike,
// a moment in the fullest layer stands for the same moment in all others.
void DropImpliedMoments(Model& model, absl::Time deadline);

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_MODEL_MOMENTS_H_

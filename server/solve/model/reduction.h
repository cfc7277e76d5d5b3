// The presolve step for variables and values.

#ifndef MESHPLAN_SERVER_SOLVE_MODEL_REDUCTION_H_
#define MESHPLAN_SERVER_SOLVE_MODEL_REDUCTION_H_

#include <optional>

#include "absl/time/time.h"
#include "server/solve/model/model.h"
#include "server/solve/model/substitution.h"

namespace meshplan::strategies {

struct Reduction {
  Model model;
  Substitution substitution;  // From the given model to this one.
};

// Shrinks a model, and keeps one of its best solutions if that costs less than the ceiling:
// - A value goes if it cannot fit, if it forces a cost at the ceiling, or if another is never
// worse.
// - A variable goes if it has one value, or if another's value leaves it only one.
//
// Returns nothing if it finds that there is no such solution.
std::optional<Reduction> Reduce(Model model, absl::Time deadline);

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_MODEL_REDUCTION_H_

// A bound from prices lets a stage take a share of each variant, which in a short chain is worth
// several percent. This one gives each stage a single variant.

#ifndef MESHPLAN_CORE_SOLVER_BRANCHING_H_
#define MESHPLAN_CORE_SOLVER_BRANCHING_H_

#include "absl/types/span.h"
#include "core/solver/priced_problem.h"

namespace meshplan {

// No solution within `budget` takes fewer seconds. It fixes the variants stage by stage, and bounds
// each branch at whichever of the prices suits it. All of `priced` are of one problem.
double BranchedBound(absl::Span<const PricedProblem> priced, double budget);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SOLVER_BRANCHING_H_

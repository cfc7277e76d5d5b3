// The input of `meshplan solve strategies`.

#ifndef MESHPLAN_SERVER_SOLVE_STRATEGY_PROBLEM_H_
#define MESHPLAN_SERVER_SOLVE_STRATEGY_PROBLEM_H_

#include "absl/status/statusor.h"
#include "server/solve/model/problem.h"

namespace meshplan {

// Reads the JSON of docs/solvers.md, plain or gzipped, from a file descriptor, which it closes.
// The text is never held as a whole, and equal tables are held once. The problem is valid.
absl::StatusOr<strategies::Problem> ReadStrategyProblem(int descriptor);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_SOLVE_STRATEGY_PROBLEM_H_

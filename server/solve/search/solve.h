// The entry point of the solver for any graph of strategies. It works in four steps:
//
//   reduce    reduction.h and moments.h drop strategies and times that cannot matter.
//   relax     relaxation.h puts prices on memory, for a lower bound and a rough answer.
//   improve   neighborhood.h solves random regions of the graph exactly.
//   prove     branching.h runs branch and bound, once the lower bound stalls.
//
// The search adds in doubles, which are exact below 2^52, and first takes larger costs to forbid.
// If that leaves no answer, it scales the costs down and searches again. The answer is checked
// against the file's own numbers in 128 bits.

#ifndef MESHPLAN_SERVER_SOLVE_SEARCH_SOLVE_H_
#define MESHPLAN_SERVER_SOLVE_SEARCH_SOLVE_H_

#include <optional>

#include "absl/time/time.h"
#include "server/solve/model/problem.h"

namespace meshplan::strategies {

struct Options {
  absl::Time deadline = absl::InfiniteFuture();
  int threads = 1;
};

struct Result {
  Strategies strategies;  // They fit.
  Total cost = 0;
  Total lower_bound = 0;  // No strategies that fit cost less.
};

// The best strategies found by the deadline, or sooner if they are proved optimal. Nothing if none
// fit. However early the deadline, it returns strategies if there are any.
std::optional<Result> Solve(const Problem& problem, const Options& options);

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_SEARCH_SOLVE_H_

// The input of `meshplan solve` for Rotor.

#ifndef MESHPLAN_SERVER_SOLVE_CHAIN_PROBLEM_H_
#define MESHPLAN_SERVER_SOLVE_CHAIN_PROBLEM_H_

#include <cstdint>
#include <istream>

#include "absl/status/statusor.h"
#include "core/recompute/chain.h"

namespace meshplan {

struct ChainProblem {
  int64_t budget = 0;
  Chain chain;
};

// Reads the budget, then ftime, btime, x, xbar, ftmp and btmp, each as its length and its entries.
// The chain that it returns is valid.
absl::StatusOr<ChainProblem> ReadChainProblem(std::istream& input);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_SOLVE_CHAIN_PROBLEM_H_

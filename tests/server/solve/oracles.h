#ifndef MESHPLAN_TESTS_SERVER_SOLVE_ORACLES_H_
#define MESHPLAN_TESTS_SERVER_SOLVE_ORACLES_H_

#include <cstdint>
#include <optional>

#include "server/solve/model/problem.h"

// None of this uses the solver's code.
namespace meshplan::strategies {

inline constexpr int64_t kForbidden = 1'000'000'000'000'000'000;

struct Recipe {
  int nodes = 7, edges = 10, max_strategies = 4;
  int64_t max_cost = 100, max_usage = 20;
  int64_t least_cost = 0;
  double ties = 0.2;        // The share of edges on which one node decides the other, at 1e18.
  double forbidden = 0.03;  // The share of other costs that are 1e18.
};

// With loops, repeated edges and empty intervals. Its limit is mostly tight, and at times too low.
Problem RandomProblem(const Recipe& recipe, int seed);

// The cost, or nothing if the strategies do not fit.
std::optional<Total> Validate(const Problem& problem, const Strategies& strategies);

// The optimum, or nothing if no strategies fit.
std::optional<Total> BruteForce(const Problem& problem);

// As an integer program with a column for each strategy and each entry of an edge. It takes costs
// of 1e18 to forbid, since its tolerances cannot weigh them. Empty if it finds none.
Strategies SolveWithHighs(const Problem& problem, double seconds);

}  // namespace meshplan::strategies

#endif  // MESHPLAN_TESTS_SERVER_SOLVE_ORACLES_H_

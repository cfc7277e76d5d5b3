#ifndef MESHPLAN_TESTS_CORE_SOLVER_BRUTE_FORCE_H_
#define MESHPLAN_TESTS_CORE_SOLVER_BRUTE_FORCE_H_

#include <vector>

#include "absl/functional/function_ref.h"
#include "core/solver/problem.h"

namespace meshplan {

void ForEachAssignment(const std::vector<int>& domains,
                       absl::FunctionRef<void(const Assignment&)> visit);

struct Outcome {
  double seconds = 0;
  double peak_bytes = 0;
};

// Steps through forward, backward and the update, allocating and freeing as `Cost` describes.
Outcome Simulate(const std::vector<Cost>& stages, double traffic_weight);

// The outcomes that no other beats in both time and peak, smallest peak first, found by trying
// every value of every variable. It shares no code with the solver.
std::vector<Outcome> BruteForce(const Problem& problem, double traffic_weight);

}  // namespace meshplan

#endif  // MESHPLAN_TESTS_CORE_SOLVER_BRUTE_FORCE_H_

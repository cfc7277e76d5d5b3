#ifndef MESHPLAN_TESTS_CORE_SOLVER_INTEGER_PROGRAM_H_
#define MESHPLAN_TESTS_CORE_SOLVER_INTEGER_PROGRAM_H_

#include <optional>

#include "core/solver/problem.h"

namespace meshplan {

inline constexpr double kNoBudget = 1e18;

// The least seconds of a solution within the budget, by HiGHS. Nothing if
// none fits.
std::optional<double> SolveWithHighs(const Problem& problem, double traffic_weight, double budget);

}  // namespace meshplan

#endif  // MESHPLAN_TESTS_CORE_SOLVER_INTEGER_PROGRAM_H_

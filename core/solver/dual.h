// Chooses the prices of memory. To solve the problem at each step of the prices would take too
// long, so the solutions that are known stand in for it.

#ifndef MESHPLAN_CORE_SOLVER_DUAL_H_
#define MESHPLAN_CORE_SOLVER_DUAL_H_

#include <vector>

#include "core/solver/primitives/prices.h"
#include "core/solver/problem.h"

namespace meshplan {

class Dual {
 public:
  struct Point {
    Prices prices;
    double budget = 0;
    double bound = -kInfinity;  // What the prices would give if there were no other solutions.
    bool can_fit = false;       // Some blend of the known solutions may be within the budget.

    // The true bound, if this solution is the cheapest of all at the prices.
    double BoundBy(const Solution& solution) const;
    // Whether a bound that was `reached` lacks at most this share of `bound`.
    bool IsNear(double reached, double tolerance) const;
  };

  void Add(const Solution& solution) { outcomes_.push_back({solution.seconds, solution.bytes}); }

  // The prices with the highest bound. They start from `fair_price`. Of many solutions, it forgets
  // those that have long played no part.
  Point Maximize(double budget, double fair_price);

 private:
  // A solution without its choices.
  struct Outcome {
    double seconds = 0;
    std::vector<double> bytes;  // By moment.
    int last_use = 0;           // The run in which it was last the cheapest at some prices.
  };

  std::vector<Outcome> outcomes_;
  int runs_ = 0;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SOLVER_DUAL_H_

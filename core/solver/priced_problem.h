// A problem without its budget, solved with prices on memory instead: it minimizes its seconds plus
// the worth of the bytes at each moment. Stages that are of one kind and pay the same prices are
// solved once, into a matrix from input to output, and the matrices are chained.
//
// It refers to `problem` and to `eliminations`, which has one for each subproblem.

#ifndef MESHPLAN_CORE_SOLVER_PRICED_PROBLEM_H_
#define MESHPLAN_CORE_SOLVER_PRICED_PROBLEM_H_

#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "core/solver/primitives/elimination.h"
#include "core/solver/primitives/prices.h"
#include "core/solver/problem.h"

namespace meshplan {

class PricedProblem {
 public:
  PricedProblem(const Problem& problem, absl::Span<const Elimination> eliminations,
                double traffic_weight, const Prices& prices);

  const Solution& best() const { return best_; }

  // No solution within `budget` takes fewer seconds.
  double Bound(double budget) const {
    return total_price_ == 0 ? bound_ : bound_ - total_price_ * budget;  // It may be infinite.
  }

  // Equal for stages that have the same best choices.
  int KindOf(int stage) const { return kind_of_[stage]; }

  Choice Best(int stage, int variant, int input, int output) const;

  // Visits every choice of `stage` that is part of a solution whose priced cost is at most `slack`
  // above the best, until `visit` returns false. Returns whether it got to the end.
  bool Enumerate(int stage, double slack, absl::FunctionRef<bool(Choice)> visit) const;

 private:
  struct Kind {
    std::vector<Elimination::Result> variants;
    Table costs, bounds;  // The least of the variants'.
  };

  const Subproblem& SubproblemOf(int stage) const;
  void SolveKinds(absl::Span<const Elimination> eliminations, double traffic_weight,
                  const Prices& prices);
  std::vector<std::vector<double>> CostsToEnd(Table Kind::* matrix) const;
  std::vector<Choice> BestChoices() const;

  const Problem& problem_;
  double total_price_;
  std::vector<Kind> kinds_;
  std::vector<int> kind_of_;
  std::vector<std::vector<double>> to_end_;  // By stage and input: the least cost from there on.
  double bound_ = 0;
  Solution best_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SOLVER_PRICED_PROBLEM_H_

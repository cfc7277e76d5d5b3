// A problem without its budget, solved with prices on memory instead: it minimizes its seconds plus
// the worth of the bytes at each moment. Stages that are of one kind and pay the same prices are
// solved once, into a matrix from input to output, and the matrices are chained.
//
// It refers to `problem` and to `eliminations`, which has one for each subproblem.

#ifndef MESHPLAN_CORE_SOLVER_PRICED_PROBLEM_H_
#define MESHPLAN_CORE_SOLVER_PRICED_PROBLEM_H_

#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "core/solver/primitives/elimination.h"
#include "core/solver/primitives/prices.h"
#include "core/solver/problem.h"

namespace meshplan {

class PricedProblem {
 public:
  // A subproblem that is solved at some prices.
  struct Kind {
    Cost weights;
    std::vector<Elimination::Result> variants;
    Table costs, bounds;                  // The least of the variants'.
    std::set<std::pair<int, int>> taken;  // The inputs and outputs that `TakeBest` has had.
  };
  using Kinds =
      std::map<std::pair<int, Cost>, std::shared_ptr<Kind>>;  // By subproblem and weights.

  // The first stages, each with a given variant.
  struct Prefix {
    int stages = 0;
    std::vector<double> bounds = {0};  // Of their priced cost, by output.
  };

  // It solves only what `known` lacks, and adds that.
  PricedProblem(const Problem& problem, absl::Span<const Elimination> eliminations,
                double traffic_weight, Prices prices, Kinds& known);

  const Problem& problem() const { return problem_; }
  const Solution& best() const { return best_; }
  const Prices& prices() const { return prices_; }

  // No solution within `budget` that starts so takes fewer seconds.
  double Bound(double budget, const Prefix& prefix) const;
  double Bound(double budget) const { return Bound(budget, {}); }
  Prefix Extended(const Prefix& prefix, int variant) const;

  // What a choice adds to the least priced cost from its input on. A solution within the budget
  // exceeds the bound by at least the sum of these.
  double Slack(int stage, const Choice& choice) const {
    return choice.cost.Dot(kinds_[stage]->weights) + to_end_[stage + 1][choice.values[kOutput]] -
           to_end_[stage][choice.values[kInput]];
  }

  // The best choice of each variant between these ends, or none if its kind has given them before.
  std::vector<Choice> TakeBest(int stage, int input, int output);

  // Visits every choice of `stage` that is part of a solution whose priced cost is at most `slack`
  // above the best, until `visit` returns false. Returns whether it got to the end.
  bool Enumerate(int stage, double slack, absl::FunctionRef<bool(Choice)> visit) const;

 private:
  const Subproblem& SubproblemOf(int stage) const;
  void SolveKinds(absl::Span<const Elimination> eliminations, double traffic_weight, Kinds& known);
  Choice Best(int stage, int variant, int input, int output) const;
  std::vector<std::vector<double>> CostsToEnd(Table Kind::* matrix) const;
  std::vector<Choice> BestChoices() const;

  const Problem& problem_;
  Prices prices_;
  std::vector<std::shared_ptr<Kind>> kinds_;  // By stage.
  // By stage and input: the least cost from there on, and its bound.
  std::vector<std::vector<double>> to_end_, bounds_to_end_;
  Solution best_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SOLVER_PRICED_PROBLEM_H_

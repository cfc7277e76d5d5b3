// Finds the fastest solution of a problem whose peak is within a budget.
//
// It puts prices on the bytes live at the moments that overflow, and moves them to where the lower
// bound that they give is highest. The choices met on the way are then mixed against the exact
// peak. In a small problem, all choices that the bound leaves open are mixed too, which proves the
// result optimal. In a larger one, branching on the stages' variants can raise the bound.
//
// Calls build on what earlier ones found. The same calls give the same results. Between calls it
// holds no tables, so a copy is cheap and goes on from there.

#ifndef MESHPLAN_CORE_SOLVER_SEARCH_H_
#define MESHPLAN_CORE_SOLVER_SEARCH_H_

#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "core/solver/combiner.h"
#include "core/solver/dual.h"
#include "core/solver/priced_problem.h"
#include "core/solver/primitives/elimination.h"
#include "core/solver/problem.h"

namespace meshplan {

class Search {
 public:
  struct Result {
    std::optional<Solution> solution;
    double bound = 0;  // No solution within the budget takes fewer seconds.
    double price = 0;  // By how many seconds that falls at most with each further byte.
  };

  // It refers to `problem`. A second of traffic counts as `traffic_weight` seconds.
  Search(const Problem& problem, double traffic_weight);

  Result Fastest(double budget);

  // Only a bound. Given a solution that is `within` the budget, it works on while that is far
  // above.
  double Bound(double budget, const std::optional<Solution>& within = std::nullopt);

  // The peak of the fastest solution of all.
  double free_peak_bytes() const { return free_.peak_bytes; }

  // The solution with the least peak that it can find.
  Solution Smallest();
  // For a caller that can keep less than any variant does, so that working memory sets the peak.
  Solution Leanest() { return combiner_.Levelled(Smallest()); }

  // The choices that it has met.
  const Combiner& combiner() const { return combiner_; }

 private:
  PricedProblem SolveAt(const Prices& prices, PricedProblem::Kinds* known = nullptr);
  void AddChoices(PricedProblem& priced, int stage, int input, int output);
  double FairPrice() const;
  void AddSmallestChoices();
  Dual::Point NextPrices(double budget, double tolerance);
  std::optional<PricedProblem> BalancePrices(double budget);
  std::optional<Solution> Combined(const std::optional<PricedProblem>& priced, double budget,
                                   double bound);
  void AddCrossings(PricedProblem& priced);
  bool IsProvable() const;
  void Prove(const PricedProblem& priced, double budget, Result& result);

  const Problem& problem_;
  double traffic_weight_;
  std::shared_ptr<const std::vector<Elimination>> eliminations_;
  Combiner combiner_;
  std::vector<std::set<int>> inputs_, outputs_;  // By subproblem: those of the solutions so far.
  Dual dual_;
  Solution free_;  // With no price on memory.
  double free_bound_ = 0;
  bool has_smallest_choices_ = false;
  std::optional<Solution> smallest_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SOLVER_SEARCH_H_

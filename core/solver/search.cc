#include "core/solver/search.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <map>
#include <ranges>
#include <utility>

#include "core/base/tuning.h"
#include "core/solver/branching.h"

namespace meshplan {
namespace {

double SolutionBits(const Problem& problem) {
  double bits = 0;
  for (int index : problem.stages) {
    for (int domain : problem.subproblems[index].graph.domains) bits += std::log2(domain);
  }
  return bits;
}

void KeepFaster(std::optional<Solution>& best, std::optional<Solution> other) {
  if (other && (!best || other->seconds < best->seconds)) best = std::move(other);
}

bool IsFar(const std::optional<Solution>& solution, double bound) {
  return !solution || solution->seconds >= bound * (1 + kTuning.settled_gap);
}

}  // namespace

Search::Search(const Problem& problem, double traffic_weight)
    : problem_(problem),
      traffic_weight_(traffic_weight),
      eliminations_(std::make_shared<const std::vector<Elimination>>(Eliminations(problem))),
      combiner_(problem, traffic_weight),
      inputs_(problem.subproblems.size()),
      outputs_(problem.subproblems.size()),
      free_({}, traffic_weight) {
  const PricedProblem free = SolveAt(Prices());
  free_ = free.best();
  free_bound_ = free.Bound(0);
}

// Also gives the combiner the best of every variant between the solution's inputs and outputs.
PricedProblem Search::SolveAt(const Prices& prices, PricedProblem::Kinds* known) {
  PricedProblem::Kinds own;
  PricedProblem priced(problem_, *eliminations_, traffic_weight_, prices, known ? *known : own);
  dual_.Add(priced.best());
  for (int stage = 0; stage < problem_.stages.size(); ++stage) {
    const Assignment& values = priced.best().choices[stage].values;
    inputs_[problem_.stages[stage]].insert(values[kInput]);
    outputs_[problem_.stages[stage]].insert(values[kOutput]);
    AddChoices(priced, stage, values[kInput], values[kOutput]);
  }
  return priced;
}

void Search::AddChoices(PricedProblem& priced, int stage, int input, int output) {
  for (Choice& choice : priced.TakeBest(stage, input, output))
    combiner_.Add(stage, std::move(choice));
}

// Gives the combiner ways to pass from the inputs of one solution to the outputs of another.
void Search::AddCrossings(PricedProblem& priced) {
  for (int stage = 0; stage < problem_.stages.size(); ++stage) {
    for (int input : inputs_[problem_.stages[stage]]) {
      for (int output : outputs_[problem_.stages[stage]]) AddChoices(priced, stage, input, output);
    }
  }
}

// At this price, the fastest solution's memory is worth as much as its time.
double Search::FairPrice() const {
  return std::max(free_.seconds, 1e-9) / std::max(free_.peak_bytes, 1.0);
}

// Gives the combiner the smallest choices of each subproblem for the update, and for the backward
// of the stages that are most likely to hold the peak.
void Search::AddSmallestChoices() {
  if (std::exchange(has_smallest_choices_, true)) return;
  const std::vector<Choice>& choices = free_.choices;
  const int stages = static_cast<int>(choices.size());
  std::map<int, int> last_stages;  // By subproblem.
  for (int stage = 0; stage < stages; ++stage) last_stages[problem_.stages[stage]] = stage;
  std::vector<int> fullest;
  std::ranges::copy(std::views::values(last_stages), std::back_inserter(fullest));
  std::ranges::stable_sort(fullest, std::greater(), [&](int stage) {
    return choices[stage].cost.kept + choices[stage].cost.working;
  });
  fullest.resize(std::min<size_t>(fullest.size(), kTuning.max_smallest_moments));
  std::set<Moment> moments = {0, stages};
  for (int stage : fullest) moments.insert(BackwardOf(stage, stages));
  PricedProblem::Kinds kinds;  // Most stages pay the same for any moment.
  std::vector<PricedProblem> least;
  least.reserve(moments.size());
  for (Moment moment : moments)
    least.push_back(SolveAt(Prices::OnlyAt(moment, kTuning.high_price * FairPrice()), &kinds));
  for (PricedProblem& priced : least) AddCrossings(priced);
}

// The choices that have been met combine into many more solutions than have been, and at little
// cost.
Dual::Point Search::NextPrices(double budget, double tolerance) {
  for (int round = 1;; ++round) {
    Dual::Point point = dual_.Maximize(budget, FairPrice());
    if (round == kTuning.max_combined_rounds) return point;
    const Solution cheapest = combiner_.Cheapest(point.prices);
    if (point.IsNear(point.BoundBy(cheapest), tolerance)) return point;
    dual_.Add(cheapest);
  }
}

// Solves the problem at the prices that maximize the dual, until the bound can rise little more.
// Returns it at those that gave the best bound, or nothing if it finds that nothing fits.
std::optional<PricedProblem> Search::BalancePrices(double budget) {
  std::optional<PricedProblem> tightest;
  double reached = -kInfinity, tolerance = kTuning.price_tolerance;
  for (int round = 1;; ++round, tolerance *= kTuning.price_tolerance_growth) {
    Dual::Point point = NextPrices(budget, tolerance);
    // Until it knows a solution that fits, the highest price only moves from moment to moment.
    if (!point.can_fit && round > 1) {
      AddSmallestChoices();
      const auto fitting = combiner_.Fastest(budget, kTuning.narrow_combiner_width).solution;
      if (!fitting) return tightest;
      dual_.Add(*fitting);
      point = dual_.Maximize(budget, FairPrice());
    }
    PricedProblem priced = SolveAt(point.prices);
    reached = std::max(reached, point.BoundBy(priced.best()));
    const bool is_last = round == kTuning.max_price_rounds || point.IsNear(reached, tolerance);
    if (is_last) AddCrossings(priced);
    if (point.can_fit && (!tightest || priced.Bound(budget) > tightest->Bound(budget))) {
      tightest.emplace(std::move(priced));
    }
    if (is_last) return tightest;
  }
}

// The prices guide the combiner. While its result is far from their bound, it gets more choices,
// and then only those that a solution nearer to the bound could have, so that it merges less.
std::optional<Solution> Search::Combined(const std::optional<PricedProblem>& priced, double budget,
                                         double bound) {
  std::optional<Solution> best;
  const auto combine = [&](double most_slack) {
    const auto slack = std::bind_front(&PricedProblem::Slack, &*priced);
    KeepFaster(best, combiner_.Fastest(budget, kTuning.combiner_width, slack, most_slack).solution);
  };
  if (priced) combine(kInfinity);
  if (!IsFar(best, bound)) return best;
  AddSmallestChoices();
  KeepFaster(best, combiner_.Fastest(budget, kTuning.combiner_width).solution);
  if (!best && Smallest().peak_bytes <= budget) best = Smallest();
  for (double share : kTuning.narrowed_gap_shares) {
    if (priced && best && IsFar(best, bound))
      combine(share * (best->seconds - priced->Bound(budget)));
  }
  return best;
}

bool Search::IsProvable() const {
  return SolutionBits(problem_) <= kTuning.max_proof_bits &&
         std::ranges::all_of(*eliminations_, &Elimination::exact);
}

// A faster solution within the budget has a priced cost that exceeds the best by at most the gap.
// If all choices within that slack can be mixed, the result is optimal.
void Search::Prove(const PricedProblem& priced, double budget, Result& result) {
  const double best = result.solution ? result.solution->seconds : kInfinity;
  const double slack = best - priced.Bound(budget) + kRounding * priced.Bound(0);
  int choices = 0;
  bool complete = true;
  for (int stage = 0; stage < problem_.stages.size() && complete; ++stage) {
    complete = priced.Enumerate(stage, slack, [&](Choice choice) {
      combiner_.Add(stage, std::move(choice));
      return ++choices < kTuning.max_proof_choices;
    });
  }
  Combiner::Result mixed = combiner_.Fastest(budget, kTuning.proof_combiner_width);
  KeepFaster(result.solution, std::move(mixed.solution));
  if (complete && mixed.exact) {
    result.bound = result.solution ? result.solution->seconds : kInfinity;
  }
}

Search::Result Search::Fastest(double budget) {
  Result result{.bound = free_bound_};
  if (free_.peak_bytes <= budget) {
    result.solution = free_;
  } else {
    const std::optional<PricedProblem> tightest = BalancePrices(budget);
    if (tightest) result.bound = std::max(result.bound, tightest->Bound(budget));
    result.price = tightest ? tightest->prices().total() : kInfinity;
    result.solution = Combined(tightest, budget, result.bound);
    if (IsProvable()) Prove(tightest ? *tightest : SolveAt(Prices()), budget, result);
  }
  if (result.solution && result.bound > result.solution->seconds * (1 - kRounding)) {
    result.bound = result.solution->seconds;
  }
  return result;
}

double Search::Bound(double budget, const std::optional<Solution>& within) {
  if (within) dual_.Add(*within);
  if (free_.peak_bytes <= budget || IsProvable()) return Fastest(budget).bound;
  std::optional<PricedProblem> tightest = BalancePrices(budget);
  if (!tightest) return free_bound_;
  const double bound = std::max(free_bound_, tightest->Bound(budget));
  if (!within || !IsFar(within, bound)) return bound;
  std::vector<PricedProblem> priced = {*std::move(tightest)};
  for (double factor : kTuning.branch_price_factors) {
    Prices prices = priced.front().prices();
    prices.Scale(factor);
    priced.push_back(SolveAt(prices));
  }
  return std::max(bound, BranchedBound(priced, budget));
}

Solution Search::Smallest() {
  if (smallest_) return *smallest_;
  AddSmallestChoices();
  Solution best = free_;
  for (double too_small = 0; best.peak_bytes - too_small > std::max(0.5, too_small * kRounding);) {
    const double budget = (too_small + best.peak_bytes) / 2;
    if (std::optional<Solution> found =
            combiner_.Fastest(budget, kTuning.narrow_combiner_width).solution) {
      best = *std::move(found);
    } else {
      too_small = budget;
    }
  }
  return smallest_.emplace(std::move(best));
}

}  // namespace meshplan

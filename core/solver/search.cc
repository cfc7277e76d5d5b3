#include "core/solver/search.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <ranges>
#include <tuple>
#include <utility>

namespace meshplan {
namespace {

constexpr double kRounding = 1e-5;  // Above the relative error of sums of floats.
constexpr int kMaxMoments = 4;
constexpr int kMaxSmallestMoments = 8;
constexpr int kMaxPrices = 16;
constexpr int kWidth = 128;

// Limits on the proof of optimality.
constexpr double kMaxProofBits = 120;  // The logarithm of the number of solutions.
constexpr int kMaxProofChoices = 200'000;
constexpr int kProofWidth = 4096;

double SolutionBits(const Problem& problem) {
  double bits = 0;
  for (int index : problem.stages) {
    for (int domain : problem.subproblems[index].graph.domains) bits += std::log2(domain);
  }
  return bits;
}

std::vector<Elimination> Eliminations(const Problem& problem) {
  std::vector<Elimination> eliminations;
  eliminations.reserve(problem.subproblems.size());
  for (const Subproblem& subproblem : problem.subproblems) {
    eliminations.emplace_back(subproblem.graph);
  }
  return eliminations;
}

void KeepFaster(std::optional<Solution>& best, std::optional<Solution> other) {
  if (other && (!best || other->seconds < best->seconds)) best = std::move(other);
}

}  // namespace

Search::Search(const Problem& problem, double traffic_weight)
    : problem_(problem),
      traffic_weight_(traffic_weight),
      eliminations_(Eliminations(problem)),
      mixer_(problem, traffic_weight),
      inputs_(problem.subproblems.size()),
      outputs_(problem.subproblems.size()),
      free_(SolveAt(0, 0)) {}

// Also gives the mixer the best of every variant between the solution's inputs and outputs.
PricedProblem Search::SolveAt(Moment moment, double price) {
  PricedProblem priced(problem_, eliminations_, traffic_weight_, moment, price);
  std::set<std::tuple<int, int, int>> seen;
  for (int stage = 0; stage < problem_.stages.size(); ++stage) {
    const Assignment& values = priced.best().choices[stage].values;
    const int index = problem_.stages[stage], input = values[kInput], output = values[kOutput];
    if (!seen.emplace(priced.KindOf(stage), input, output).second) continue;
    inputs_[index].insert(input);
    outputs_[index].insert(output);
    for (int variant = 0; variant < problem_.subproblems[index].variants.size(); ++variant) {
      mixer_.Add(stage, priced.Best(stage, variant, input, output));
    }
  }
  return priced;
}

// Gives the mixer ways to pass from the inputs of one solution to the outputs of another.
void Search::AddCrossings(const PricedProblem& priced) {
  std::set<int> seen;
  for (int stage = 0; stage < problem_.stages.size(); ++stage) {
    if (!seen.insert(priced.KindOf(stage)).second) continue;
    const int index = problem_.stages[stage];
    for (int variant = 0; variant < problem_.subproblems[index].variants.size(); ++variant) {
      for (int input : inputs_[index]) {
        for (int output : outputs_[index]) {
          mixer_.Add(stage, priced.Best(stage, variant, input, output));
        }
      }
    }
  }
}

// The problem at a price that leaves the fewest bytes at `moment`.
const PricedProblem& Search::LeastAt(Moment moment) {
  if (!least_.contains(moment)) {
    // High enough that memory decides, and low enough that floats still tell times apart.
    const Solution& fastest = free_.best();
    const double price = 1e4 * std::max(fastest.seconds, 1e-9) / std::max(fastest.peak_bytes, 1.0);
    least_.emplace(moment, SolveAt(moment, price));
  }
  return least_.at(moment);
}

// Gives the mixer the smallest choices of each subproblem for the update, and for the backward of
// the stages that are most likely to hold the peak.
void Search::AddSmallestChoices() {
  const std::vector<Choice>& choices = free_.best().choices;
  const int stages = static_cast<int>(choices.size());
  std::map<int, Moment> last_stage;  // By subproblem.
  for (int stage = 0; stage < stages; ++stage) last_stage[problem_.stages[stage]] = stage;
  std::vector<Moment> moments;
  std::ranges::copy(std::views::values(last_stage), std::back_inserter(moments));
  std::ranges::stable_sort(moments, std::greater(), [&](Moment moment) {
    return choices[moment].cost.kept + choices[moment].cost.working;
  });
  moments.resize(std::min<size_t>(moments.size(), kMaxSmallestMoments));
  moments.insert(moments.end(), {stages - 1, stages});
  for (Moment moment : moments) LeastAt(moment);
  for (const PricedProblem& priced : std::views::values(least_)) AddCrossings(priced);
}

// Returns the problem at the price that gives the best bound for the bytes at `moment`, or nothing
// if these are no constraint or cannot be met. If the side that meets it is too large at another
// moment, `next` becomes that moment.
std::optional<PricedProblem> Search::BalancePrice(Moment moment, double budget, Moment& next) {
  Solution large = free_.best(), small = LeastAt(moment).best();
  const auto point_on = [&] { next = small.peak_bytes > budget ? small.peak_moment : moment; };
  point_on();
  if (large.BytesAt(moment) <= budget || small.BytesAt(moment) > budget) return std::nullopt;
  for (int round = 1;; ++round) {
    const double price = std::max(small.seconds - large.seconds, 0.0) /
                         (large.BytesAt(moment) - small.BytesAt(moment));
    PricedProblem priced = SolveAt(moment, price);
    const auto cost = [&](const Solution& s) { return s.seconds + price * s.BytesAt(moment); };
    const bool settled = cost(priced.best()) >= cost(small) * (1 - kRounding);
    (priced.best().BytesAt(moment) <= budget ? small : large) = priced.best();
    point_on();
    if (settled || round == kMaxPrices) return priced;
  }
}

// A faster solution within the budget has a priced cost that exceeds the best by at most the gap.
// If all choices within that slack can be mixed, the result is optimal.
void Search::Prove(const PricedProblem& priced, double budget, Result& result) {
  if (SolutionBits(problem_) > kMaxProofBits) return;
  if (!std::ranges::all_of(eliminations_, &Elimination::exact)) return;
  const double best = result.solution ? result.solution->seconds : kInfinity;
  const double slack = best - priced.Bound(budget) + kRounding * priced.Bound(0);
  int choices = 0;
  bool complete = true;
  for (int stage = 0; stage < problem_.stages.size() && complete; ++stage) {
    complete = priced.Enumerate(stage, slack, [&](Choice choice) {
      mixer_.Add(stage, std::move(choice));
      return ++choices < kMaxProofChoices;
    });
  }
  Mixer::Result mixed = mixer_.Fastest(budget, kProofWidth);
  KeepFaster(result.solution, std::move(mixed.solution));
  if (complete && mixed.exact) {
    result.bound = result.solution ? result.solution->seconds : kInfinity;
  }
}

Search::Result Search::Fastest(double budget) {
  Result result{.bound = free_.Bound(budget)};
  if (free_.best().peak_bytes <= budget) {
    result.solution = free_.best();
  } else {
    // Lowering one peak can uncover another, which then gets its own price.
    std::optional<PricedProblem> tightest;
    std::set<Moment> seen;
    for (Moment moment = free_.best().peak_moment;
         seen.size() < kMaxMoments && seen.insert(moment).second;) {
      std::optional<PricedProblem> priced = BalancePrice(moment, budget, moment);
      if (!priced) continue;
      AddCrossings(*priced);
      if (priced->Bound(budget) <= result.bound) continue;
      result.bound = priced->Bound(budget);
      tightest.emplace(*std::move(priced));
    }
    if (seen.size() > 1) AddSmallestChoices();
    result.solution = mixer_.Fastest(budget, kWidth).solution;
    if (!result.solution && Smallest().peak_bytes <= budget) {
      result.solution = Smallest();
      KeepFaster(result.solution, mixer_.Fastest(budget, kWidth).solution);
    }
    Prove(tightest ? *tightest : free_, budget, result);
  }
  if (result.solution && result.bound > result.solution->seconds * (1 - kRounding)) {
    result.bound = result.solution->seconds;
  }
  return result;
}

Solution Search::Smallest() {
  if (smallest_) return *smallest_;
  AddSmallestChoices();
  Solution best = free_.best();
  for (double too_small = 0; best.peak_bytes - too_small > std::max(0.5, too_small * kRounding);) {
    const double budget = (too_small + best.peak_bytes) / 2;
    if (std::optional<Solution> found = mixer_.Fastest(budget, kWidth / 4).solution) {
      best = *std::move(found);
    } else {
      too_small = budget;
    }
  }
  return smallest_.emplace(std::move(best));
}

}  // namespace meshplan

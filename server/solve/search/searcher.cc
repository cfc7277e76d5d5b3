#include "server/solve/search/searcher.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "absl/time/clock.h"

namespace meshplan::strategies {

Searcher::Searcher(const Model& model, Incumbent& incumbent, int index)
    : model_(model),
      incumbent_(incumbent),
      index_(index),
      random_(index),
      relaxation_(model),
      prices_(model.FirstPrices()),
      branching_(model, incumbent),
      step_start_(absl::Now()) {}

void Searcher::Run() {
  constexpr int kFirstSweeps = 100, kMostSweeps = 6400;
  int sweeps = kFirstSweeps;
  for (int round = 0; round == 0 || HasTime(); ++round) {
    const absl::Time start = absl::Now();
    const double bound = incumbent_.bound();
    if (index_ > 0) relaxation_ = Relaxation(model_);
    Candidate candidate = index_ == 0 ? Relax(sweeps, round == 0 ? 0.5 : 0.1)
                                      : Relax(static_cast<int>(LogUniform(30, sweeps)), 0.5);
    sweeps = std::min(2 * sweeps, kMostSweeps);
    const absl::Duration patience = (absl::Now() - start) / 4;
    Improve(candidate, candidate.values(), patience);

    if (const std::optional<Assignment> values = incumbent_.values(); values && HasTime()) {
      Candidate best(model_, *values);
      best.Mix(candidate.values(), prices_);
      Improve(best, candidate.values(), patience);
    }
    constexpr double kStalled = 0.1;  // Of the gap was closed.
    if (index_ == 0 && incumbent_.bound() - bound <= kStalled * (incumbent_.cost() - bound)) {
      Branch(absl::Now() - start);
    }
  }
}

Candidate Searcher::Relax(int sweeps, double first_step) {
  constexpr double kLastStep = 0.02;  // Of the first.
  constexpr double kSettled = 0.6;    // The progress from which assignments are worth mixing.
  const absl::Time start = absl::Now();
  const absl::Duration allowed = incumbent_.TimeLeft() / 3 + absl::Microseconds(1);
  PriceSteps steps;
  std::optional<Candidate> mixed;
  for (int sweep = 1;; ++sweep) {
    relaxation_.SetPrices(prices_);
    const Candidate candidate(model_, relaxation_.Sweep());
    const double progress =
        std::max(1.0 * sweep / sweeps, absl::FDivDuration(absl::Now() - start, allowed));
    const bool is_last = progress >= 1 || !HasTime();
    incumbent_.Offer(candidate);
    if (mixed) mixed->Mix(candidate.values(), prices_);
    if (!mixed && (progress >= kSettled || is_last)) mixed = candidate;
    if (is_last || sweep % 32 == 0) incumbent_.RaiseBound(relaxation_.Bound());
    sweep_time_ = (absl::Now() - start) / sweep;
    if (is_last) return *std::move(mixed);
    steps.Take(candidate.excess(), first_step * std::pow(kLastStep, progress), prices_);
  }
}

void Searcher::Branch(absl::Duration time) {
  constexpr int kUsefulSweeps = 5000;  // Fewer are better spent on the whole model.
  if (incumbent_.TimeLeft() < kUsefulSweeps * sweep_time_) return;
  const absl::Time end = absl::Now() + time;
  while (absl::Now() < end && HasTime()) branching_.Step(relaxation_, prices_);
}

// Stops once it has gained next to nothing for as long as it had been gaining, and for `patience`.
void Searcher::Improve(Candidate& candidate, const Assignment& guide, absl::Duration patience) {
  constexpr double kGain = 1e-4;
  constexpr int kLeastSteps = 20;
  const absl::Time start = absl::Now();
  absl::Time end = start + patience;
  double to_beat = kInfinity;
  incumbent_.Offer(candidate);
  for (int steps = 0; (steps < kLeastSteps || absl::Now() < end) && HasTime(); ++steps) {
    SearchAround(candidate, guide);
    incumbent_.Offer(candidate);
    if (!candidate.fits() || candidate.cost() >= to_beat) continue;
    to_beat = (1 - kGain) * candidate.cost();
    end = absl::Now() + std::max(patience, (absl::Now() - start) / 2);
    steps = 0;
  }
}

// Solves one neighborhood at several prices, which close in on the limit from both sides.
void Searcher::SearchAround(Candidate& candidate, const Assignment& guide) {
  constexpr int kSolves = 6;
  constexpr double kWorkInAll = 2e8;  // It bounds the memory of the elimination's tables, too.
  Neighborhood::Shape shape{.variables = static_cast<int>(LogUniform(30, 2.0 * model_.size())) + 1,
                            .seeds = static_cast<int>(1 + random_() % 3),
                            .kept_share = random_() % 2 == 0 ? 0 : 0.5};
  shape.max_work = std::min(LogUniform(500, 20000), kWorkInAll / shape.variables);
  const double noise = LogUniform(0.05, 4);
  const Neighborhood neighborhood(
      model_, candidate.values(), shape,
      [&](Variable v) { return Ranked(v, candidate.values()[v], guide[v], noise); }, random_);

  Prices prices = prices_;
  prices.Scale(LogUniform(0.5, 2));
  // Mixing the solutions with each other finds what is far from the candidate, yet better.
  Candidate solution = candidate;
  std::optional<Candidate> mixed;
  double step = 0.7;
  for (int solve = 0; solve < kSolves && HasTime(); ++solve) {
    const bool did_fit = solution.fits();
    solution.Assign(neighborhood.Best(prices));
    candidate.Mix(solution.values(), prices);
    if (solution.fits() && prices.empty()) return;
    if (mixed) {
      mixed->Mix(solution.values(), prices);
      candidate.Mix(mixed->values(), prices);
      if (solution.fits() != did_fit) step /= 2;
    } else {
      mixed = solution;
    }
    if (!candidate.fits()) step *= 2;
    prices.Adjust(solution.excess(), std::abs(solution.excess().Peak()) + 1, step);
  }
}

std::vector<int> Searcher::Ranked(Variable v, int present, int guide, double noise) {
  std::vector<double> ranks = relaxation_.Belief(v);
  const double least = std::ranges::min(ranks);
  std::uniform_real_distribution<float> blur(1, 1 + noise);
  for (double& rank : ranks) rank = (rank - least + 1) * blur(random_);
  ranks[guide] = -1;
  ranks[present] = -2;
  std::vector<int> values(ranks.size());
  std::iota(values.begin(), values.end(), 0);
  std::ranges::sort(values, {}, [&](int value) { return ranks[value]; });
  return values;
}

double Searcher::LogUniform(double low, double high) {
  return low * std::pow(high / low, std::uniform_real_distribution<double>()(random_));
}

bool Searcher::HasTime() {
  const absl::Time now = absl::Now();
  longest_step_ = std::max(longest_step_, now - std::exchange(step_start_, now));
  return incumbent_.TimeLeft() > longest_step_;
}

}  // namespace meshplan::strategies

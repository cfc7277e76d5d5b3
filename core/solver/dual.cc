#include "core/solver/dual.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/base/tuning.h"

namespace meshplan {

double Dual::Point::BoundBy(const Solution& solution) const {
  return solution.seconds + prices.WorthOf(solution.bytes) - prices.total() * budget;
}

bool Dual::Point::IsNear(double reached, double tolerance) const {
  return reached >= bound * (1 - tolerance) - prices.total() * budget * kRounding;
}

Dual::Point Dual::Maximize(double budget, double fair_price) {
  std::vector<PeakTree> excesses;
  excesses.reserve(outcomes_.size());
  for (const Outcome& outcome : outcomes_) {
    excesses.emplace_back(outcome.bytes)
        .Add({0, static_cast<Moment>(outcome.bytes.size())}, -budget);
  }
  Prices prices(fair_price, kTuning.high_price * fair_price);
  const auto bound_of = [&](const Outcome& outcome) {
    return outcome.seconds + prices.WorthOf(outcome.bytes) - prices.total() * budget;
  };
  Point best;
  ++runs_;
  PriceSteps steps;
  const double decay =
      std::pow(kTuning.last_price_step / kTuning.first_price_step, 1.0 / kTuning.price_steps);
  double step = kTuning.first_price_step;
  for (int taken = 0; taken < kTuning.price_steps; ++taken, step *= decay) {
    const auto cheapest = std::ranges::min_element(outcomes_, {}, bound_of);
    cheapest->last_use = runs_;
    if (bound_of(*cheapest) > best.bound) best = {prices, budget, bound_of(*cheapest)};
    steps.Take(excesses[cheapest - outcomes_.begin()], step, prices);
  }
  // A blend that fits would be no slower than the slowest of its parts.
  best.can_fit = best.bound <= std::ranges::max_element(outcomes_, {}, &Outcome::seconds)->seconds;
  if (outcomes_.size() > kTuning.max_outcomes) {
    std::ranges::stable_sort(outcomes_, std::greater(), &Outcome::last_use);
    outcomes_.resize(kTuning.max_outcomes);
  }
  return best;
}

}  // namespace meshplan

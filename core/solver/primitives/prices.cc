#include "core/solver/primitives/prices.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace meshplan {

Prices Prices::OnlyAt(Moment moment, double price) {
  Prices prices;
  prices.moments_ = {moment};
  prices.prices_ = {price};
  prices.Sum();
  return prices;
}

double Prices::Of(Span span) const {
  const auto before = [&](Moment moment) {
    return sums_[std::ranges::lower_bound(moments_, moment) - moments_.begin()];
  };
  return before(span.end) - before(span.begin);
}

// From the sums, so that their rounding is the same as in `Of`.
double Prices::WorthOf(absl::Span<const double> by_moment) const {
  double worth = 0;
  for (int i = 0; i < size(); ++i) worth += (sums_[i + 1] - sums_[i]) * by_moment[moments_[i]];
  return worth;
}

void Prices::Scale(double factor) {
  for (double& price : prices_) price *= factor;
  Sum();
}

void Prices::Adjust(const PeakTree& excess, double scale, double step) {
  constexpr double kPeakShare = 0.2;    // Of the total, that the peak grows as if it had.
  constexpr double kNegligible = 1e-4;  // Of the total.
  const auto growth = [&](double over) {
    return std::exp(step * std::clamp(over / scale, -1., 1.));
  };
  const double before = moments_.empty() ? first_ : total();
  int kept = 0;
  for (int i = 0; i < size(); ++i) {
    moments_[kept] = moments_[i];
    prices_[kept] = prices_[i] * growth(excess.At(moments_[i]));
    if (prices_[kept] > kNegligible * before) ++kept;
  }
  moments_.resize(kept);
  prices_.resize(kept);

  if (excess.Peak() > 0) {
    const Moment peak = excess.PeakMoment();
    const size_t i = std::ranges::lower_bound(moments_, peak) - moments_.begin();
    if (i == size() || moments_[i] != peak) {
      moments_.insert(moments_.begin() + i, peak);
      prices_.insert(prices_.begin() + i, kept == 0 ? before : 0);
    }
    prices_[i] += std::max(0., kPeakShare * before - prices_[i]) * (growth(excess.Peak()) - 1);
  }
  Sum();
  if (total() > most_) Scale(0.5 * most_ / total());
}

void Prices::Sum() {
  sums_.resize(prices_.size() + 1);
  std::partial_sum(prices_.begin(), prices_.end(), sums_.begin() + 1);
}

void PriceSteps::Take(const PeakTree& excess, double step, Prices& prices) {
  if (excess.Peak() <= 0 && prices.empty()) return;
  constexpr double kMemory = 0.8;
  const double distance = std::abs(excess.Peak()) + 1;
  distance_ = distance_ == 0 ? distance : std::lerp(distance, distance_, kMemory);
  prices.Adjust(excess, distance_, step);
}

}  // namespace meshplan

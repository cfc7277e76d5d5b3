#include "server/solve/search/incumbent.h"

#include <algorithm>
#include <cmath>

#include "absl/time/clock.h"

namespace meshplan::strategies {

void Incumbent::Offer(const Candidate& candidate) {
  const absl::MutexLock lock(mutex_);
  if (!candidate.fits() || candidate.cost() >= cost_) return;
  values_ = candidate.values();
  cost_ = candidate.cost();
}

void Incumbent::RaiseBound(double bound) {
  const absl::MutexLock lock(mutex_);
  bound_ = std::max(bound_.load(), std::min({std::ceil(bound), cost(), kCeiling}));
}

std::optional<Assignment> Incumbent::values() const {
  const absl::MutexLock lock(mutex_);
  return values_;
}

bool Incumbent::Prunes(double bound) const {
  return std::ceil(bound) >= std::min(cost(), kCeiling);
}

absl::Duration Incumbent::TimeLeft() const {
  if (Prunes(bound_)) return absl::ZeroDuration();
  return std::max(absl::ZeroDuration(), (cost_ < kCeiling ? deadline_ : trial_end_) - absl::Now());
}

}  // namespace meshplan::strategies

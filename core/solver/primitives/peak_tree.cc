#include "core/solver/primitives/peak_tree.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

namespace meshplan {

std::vector<double> Tally::ByMoment() && {
  changes_.pop_back();
  std::partial_sum(changes_.begin(), changes_.end(), changes_.begin());
  return std::move(changes_);
}

PeakTree::PeakTree(absl::Span<const double> heights)
    : leaves_(static_cast<int>(std::bit_ceil(heights.size()))),
      added_(size_t{2} * leaves_),
      peaks_(size_t{2} * leaves_, -kInfinity) {
  std::ranges::copy(heights, peaks_.begin() + leaves_);
  for (size_t node = leaves_ - 1; node > 0; --node) {
    peaks_[node] = std::max(peaks_[2 * node], peaks_[2 * node + 1]);
  }
}

void PeakTree::Add(Span span, double amount) {
  if (span.empty()) return;
  const auto raise = [&](int node) {
    added_[node] += amount;
    peaks_[node] += amount;
  };
  const int first = span.begin + leaves_, last = span.end - 1 + leaves_;
  for (int low = first, high = last + 1; low < high; low /= 2, high /= 2) {
    if (low % 2 == 1) raise(low++);
    if (high % 2 == 1) raise(--high);
  }
  for (size_t low = first / 2, high = last / 2; low > 0; low /= 2, high /= 2) {
    for (size_t node : {low, high}) {
      peaks_[node] = std::max(peaks_[2 * node], peaks_[2 * node + 1]) + added_[node];
    }
  }
}

Moment PeakTree::PeakMoment() const {
  size_t node = 1;
  while (node < leaves_) node = 2 * node + (peaks_[2 * node + 1] > peaks_[2 * node] ? 1 : 0);
  return static_cast<int>(node) - leaves_;
}

double PeakTree::Peak(Span span, int node, Span covered) const {
  if (span.end <= covered.begin || covered.end <= span.begin) return -kInfinity;
  if (span.begin <= covered.begin && covered.end <= span.end) return peaks_[node];
  const int middle = (covered.begin + covered.end) / 2;
  return added_[node] + std::max(Peak(span, 2 * node, {covered.begin, middle}),
                                 Peak(span, 2 * node + 1, {middle, covered.end}));
}

}  // namespace meshplan

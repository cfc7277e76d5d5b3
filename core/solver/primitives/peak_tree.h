// Memory over time. Time is a row of numbered moments, and each amount is held for a span of them.

#ifndef MESHPLAN_CORE_SOLVER_PRIMITIVES_PEAK_TREE_H_
#define MESHPLAN_CORE_SOLVER_PRIMITIVES_PEAK_TREE_H_

#include <limits>
#include <vector>

#include "absl/types/span.h"

namespace meshplan {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// A time at which memory may run out. They are numbered in order.
using Moment = int;

// The moments from `begin` up to, but not including, `end`.
struct Span {
  Moment begin = 0, end = 0;

  bool empty() const { return begin >= end; }
  bool Holds(Moment moment) const { return begin <= moment && moment < end; }
  auto operator<=>(const Span&) const = default;
};

// Sums amounts that are each held for a span.
class Tally {
 public:
  explicit Tally(size_t moments) : changes_(moments + 1) {}

  void Add(Span span, double amount) {
    changes_[span.begin] += amount;
    changes_[span.end] -= amount;
  }
  std::vector<double> ByMoment() &&;

 private:
  std::vector<double> changes_;
};

// A number for each moment, in a tree that adds to a span and finds the peak in logarithmic time.
class PeakTree {
 public:
  explicit PeakTree(absl::Span<const double> heights);

  void Add(Span span, double amount);

  // Minus infinity if there are no moments.
  double Peak() const { return peaks_[1]; }
  double Peak(Span span) const { return Peak(span, 1, {0, leaves_}); }
  double At(Moment moment) const { return Peak({moment, moment + 1}); }
  Moment PeakMoment() const;

 private:
  double Peak(Span span, int node, Span covered) const;

  int leaves_;
  std::vector<double> added_;  // To all below a node.
  std::vector<double> peaks_;  // Below a node, without what its ancestors add.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SOLVER_PRIMITIVES_PEAK_TREE_H_

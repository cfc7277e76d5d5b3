// Lagrange multipliers for a limit on memory. A price is in units of the objective for each unit of
// memory, so for the planner in seconds a byte. None is negative.

#ifndef MESHPLAN_CORE_SOLVER_PRIMITIVES_PRICES_H_
#define MESHPLAN_CORE_SOLVER_PRIMITIVES_PRICES_H_

#include <vector>

#include "absl/types/span.h"
#include "core/solver/primitives/peak_tree.h"

namespace meshplan {

// What a unit of memory costs at each moment. With prices in place of its limit a problem is only a
// sum of tables, and the least of that, less the worth of the limit, bounds the problem from below.
// Few moments have a price.
class Prices {
 public:
  // None yet. The first moment to overflow is given `first`, and all together stay below `most`.
  explicit Prices(double first = 1, double most = kInfinity) : first_(first), most_(most) {}

  static Prices OnlyAt(Moment moment, double price);

  // Of one unit held for the span.
  double Of(Span span) const;

  double WorthOf(absl::Span<const double> by_moment) const;

  void Scale(double factor);

  // Raises prices where there is an excess, and lowers them where there is room. A moment that is
  // `scale` or more from the limit changes by the factor exp(step).
  void Adjust(const PeakTree& excess, double scale, double step);

  int size() const { return static_cast<int>(moments_.size()); }
  bool empty() const { return moments_.empty(); }
  double total() const { return sums_.back(); }

 private:
  void Sum();

  double first_, most_;
  std::vector<Moment> moments_;     // In order.
  std::vector<double> prices_;      // For each of those.
  std::vector<double> sums_ = {0};  // Of the prices before each, and of all.
};

// A run of price adjustments, each measured against how far recent ones were from the limit.
class PriceSteps {
 public:
  void Take(const PeakTree& excess, double step, Prices& prices);

 private:
  double distance_ = 0;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SOLVER_PRIMITIVES_PRICES_H_

#ifndef MESHPLAN_CORE_SOLVER_STRATEGIES_PRICES_H_
#define MESHPLAN_CORE_SOLVER_STRATEGIES_PRICES_H_

#include <vector>

#include "core/solver/strategies/model.h"
#include "core/solver/strategies/profile.h"

namespace meshplan::strategies {

// What a unit of memory costs at each moment. With prices in place of the limit a model is only a
// sum of tables, and its least cost, less the worth of the room, bounds the model's from below.
// Few moments have a price. It refers to the model.
class Prices {
 public:
  // None yet.
  explicit Prices(const Model& model);

  // Of one unit held for the span.
  double Of(Span span) const;

  // Adds what each value of the variable pays for its loads.
  void Charge(Variable v, std::vector<double>& costs) const;

  double WorthOfRoom() const;

  void Scale(double factor);

  // Raises prices where there is an excess, and lowers them where there is room. A moment that is
  // `scale` or more from the limit changes by the factor exp(step).
  void Adjust(const Profile& excess, double scale, double step);

  int size() const { return static_cast<int>(moments_.size()); }
  bool empty() const { return moments_.empty(); }
  double total() const { return sums_.back(); }

 private:
  void Sum();

  const Model* model_;
  double first_;                    // What the first moment to overflow is given.
  std::vector<int> moments_;        // In order.
  std::vector<double> prices_;      // For each of those.
  std::vector<double> sums_ = {0};  // Of the prices before each, and of all.
};

// A run of price adjustments, each measured against how far recent ones were from the limit.
class PriceSteps {
 public:
  void Take(const Profile& excess, double step, Prices& prices);

 private:
  double distance_ = 0;
};

}  // namespace meshplan::strategies

#endif  // MESHPLAN_CORE_SOLVER_STRATEGIES_PRICES_H_

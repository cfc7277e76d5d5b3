#ifndef MESHPLAN_CORE_SOLVER_STRATEGIES_PROFILE_H_
#define MESHPLAN_CORE_SOLVER_STRATEGIES_PROFILE_H_

#include <vector>

#include "absl/types/span.h"
#include "core/solver/strategies/timeline.h"

namespace meshplan::strategies {

// A number for each moment, in a tree that adds to a span and finds the peak in logarithmic time.
class Profile {
 public:
  explicit Profile(absl::Span<const double> heights);

  void Add(Span span, double amount);

  // Minus infinity if there are no moments.
  double Peak() const { return peaks_[1]; }
  double Peak(Span span) const { return Peak(span, 1, {0, leaves_}); }
  int PeakMoment() const;

 private:
  double Peak(Span span, int node, Span covered) const;

  int leaves_;
  std::vector<double> added_;  // To all below a node.
  std::vector<double> peaks_;  // Below a node, without what its ancestors add.
};

}  // namespace meshplan::strategies

#endif  // MESHPLAN_CORE_SOLVER_STRATEGIES_PROFILE_H_

#ifndef MESHPLAN_CORE_SOLVER_STRATEGIES_TIMELINE_H_
#define MESHPLAN_CORE_SOLVER_STRATEGIES_TIMELINE_H_

#include <vector>

#include "core/solver/profile.h"
#include "core/solver/strategies/problem.h"

namespace meshplan::strategies {

// The times at which memory can run out, numbered as moments. Usage peaks only where an interval
// has just begun and another is about to end, and matters only where some choice does not fit.
struct Timeline {
  explicit Timeline(const Problem& problem);

  std::vector<Span> spans;  // By node.
  std::vector<Total> room;  // By moment: what the leanest strategies leave of the limit.
};

}  // namespace meshplan::strategies

#endif  // MESHPLAN_CORE_SOLVER_STRATEGIES_TIMELINE_H_

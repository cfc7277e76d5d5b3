#ifndef MESHPLAN_CORE_SOLVER_STRATEGIES_TIMELINE_H_
#define MESHPLAN_CORE_SOLVER_STRATEGIES_TIMELINE_H_

#include <vector>

#include "core/solver/strategies/problem.h"

namespace meshplan::strategies {

// The moments from `begin` up to, but not including, `end`.
struct Span {
  int begin = 0, end = 0;

  bool empty() const { return begin >= end; }
  bool Holds(int moment) const { return begin <= moment && moment < end; }
  auto operator<=>(const Span&) const = default;
};

// The times at which memory can run out, numbered as moments. Usage peaks only where an interval
// has just begun and another is about to end, and matters only where some choice does not fit.
struct Timeline {
  explicit Timeline(const Problem& problem);

  std::vector<Span> spans;  // By node.
  std::vector<Total> room;  // By moment: what the leanest strategies leave of the limit.
};

}  // namespace meshplan::strategies

#endif  // MESHPLAN_CORE_SOLVER_STRATEGIES_TIMELINE_H_

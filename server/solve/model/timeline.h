// Reduces a problem's times to those that matter.

#ifndef MESHPLAN_SERVER_SOLVE_MODEL_TIMELINE_H_
#define MESHPLAN_SERVER_SOLVE_MODEL_TIMELINE_H_

#include <vector>

#include "core/solver/primitives/peak_tree.h"
#include "server/solve/model/problem.h"

namespace meshplan::strategies {

// The times at which memory can run out, numbered as moments. Usage peaks only where an interval
// has just begun and another is about to end, and matters only where some choice does not fit.
struct Timeline {
  explicit Timeline(const Problem& problem);

  std::vector<Span> spans;  // By node.
  std::vector<Total> room;  // By moment: what the lowest strategies leave of the limit.
};

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_MODEL_TIMELINE_H_

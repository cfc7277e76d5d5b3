// The exact search for small problems.

#ifndef MESHPLAN_SERVER_SOLVE_SEARCH_EXHAUSTIVE_H_
#define MESHPLAN_SERVER_SOLVE_SEARCH_EXHAUSTIVE_H_

#include <cstdint>

#include "server/solve/model/problem.h"

namespace meshplan::strategies {

// Replaces `best`, which fits, with better strategies by a depth-first search in 128 bits. It is
// for small problems, whose costs may be too far apart for a `Model`. Returns whether it got to the
// end within `max_work`, which proves `best` optimal.
bool SearchExhaustively(const Problem& problem, int64_t max_work, Strategies& best);

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_SEARCH_EXHAUSTIVE_H_

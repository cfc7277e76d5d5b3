// The edges of the flat search: each way to run a stretch of a tape, with its time and memory.
// Units are the tape's.

#ifndef MESHPLAN_CORE_RECOMPUTE_MOVES_H_
#define MESHPLAN_CORE_RECOMPUTE_MOVES_H_

#include <cstdint>
#include <vector>

#include "core/recompute/tape.h"

namespace meshplan {

// One way to get from a cut of a tape to a later one: plainly, or as one region.
struct Move {
  Region region;           // With neither flag, it is none.
  std::vector<int> keep;   // Steps.
  double seconds = 0;      // More than the tape takes.
  std::vector<int> holds;  // In order, the buffers that stay on the device until its backward.
  int64_t host_bytes = 0;
  // The most that is live, without buffers from before it, in its forward and from then on.
  int64_t forward_bytes = 0, backward_bytes = 0;
};

// The steps from `begin` to before `end`, with all that they save kept.
Move PlainMove(const Tape& tape, int begin, int end);

// Those steps as a region that keeps nothing, and then ever more results: first those that save the
// most time for their size. If the user has pinned them, only the pinned way.
std::vector<Move> RecomputingMoves(const Tape& tape, int begin, int end);

// The same move, with what it holds on the host.
Move Offloaded(const Tape& tape, Move move);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RECOMPUTE_MOVES_H_

// An independent check of a sequence, which gives its time and its peak.

#ifndef MESHPLAN_CORE_RECOMPUTE_SIMULATE_H_
#define MESHPLAN_CORE_RECOMPUTE_SIMULATE_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "core/recompute/chain.h"
#include "core/recompute/sequence.h"

namespace meshplan {

struct Simulation {
  double time = 0;   // The sequence's cost, and the backward of the loss.
  int64_t peak = 0;  // With the chain's input.
};

// Follows a sequence on a valid chain, value by value. It shares nothing with the solver, and fails
// if an operation lacks an operand or backward does not end.
absl::StatusOr<Simulation> Simulate(const Chain& chain, const Sequence& sequence);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RECOMPUTE_SIMULATE_H_

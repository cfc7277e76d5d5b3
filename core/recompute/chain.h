// The problem that Rotor solves: a chain of stages with their times and sizes. The units are the
// caller's, and the same for all times and for all sizes.

#ifndef MESHPLAN_CORE_RECOMPUTE_CHAIN_H_
#define MESHPLAN_CORE_RECOMPUTE_CHAIN_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace meshplan {

// A network as n stages in a row and then the loss, which is stage n. The names are those of
// Herrmann et al., "Optimal checkpointing for heterogeneous chains" (hal-02352969).
//
//     x[0] --> stage 0 --> x[1] --> stage 1 --> x[2] --> loss
//                 '-- xbar[1]          '-- xbar[2]
struct Chain {
  std::vector<double> ftime;  // n: the time of each forward.
  std::vector<double> btime;  // n + 1: of each backward.
  std::vector<int64_t> x;     // n + 1: the size of each input.
  std::vector<int64_t> xbar;  // n + 1: all that the stage before keeps, with its output.
  std::vector<int64_t> ftmp;  // n: temporary memory of each forward.
  std::vector<int64_t> btmp;  // n + 1: of each backward, with the gradient that it makes.
  // Empty, or n + 1: what each backward leaves behind in place of the one after it. Empty means
  // `x`. A real step also piles up the gradients of its parameters.
  std::vector<int64_t> gradient;

  int length() const { return static_cast<int>(ftime.size()); }

  // The gradient that is live while backward waits for `stage`. The loss waits with none.
  int64_t GradientAfter(int stage) const {
    return stage == length() ? 0 : (gradient.empty() ? x : gradient)[stage + 1];
  }

  // With its sizes counted in whole units, rounded up.
  Chain Discretized(int64_t unit) const;

  // A tuple (ftime, btime, x, xbar, ftmp, btmp) for each stage.
  std::string ToString() const;
};

inline constexpr int kMaxChainLength = 1000;
inline constexpr int64_t kMaxChainSize = int64_t{1} << 50;  // So no sum of sizes overflows.

// An error names the list.
absl::Status ValidateChain(const Chain& chain);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RECOMPUTE_CHAIN_H_

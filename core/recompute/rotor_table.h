// The table of Rotor's dynamic program, filled with vector instructions. Memory is counted in
// slots.

#ifndef MESHPLAN_CORE_RECOMPUTE_ROTOR_TABLE_H_
#define MESHPLAN_CORE_RECOMPUTE_ROTOR_TABLE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <variant>

#include "core/recompute/chain.h"

namespace meshplan {

// Rotor's subproblem (s, t) is forward and backward of the stages s to t. The input of s is paid
// for elsewhere, and the gradient after t is live. It starts with one of two moves:
//
//     Fe_s, (s + 1, t) beside xbar[s + 1], B_s
//     CF_s Fn_s+1 ... Fn_k-1, (k, t) beside x[k], (s, k - 1)

// The memory that the first move needs for its own two operations. For the loss, that is L.
inline int64_t KeepNeed(const Chain& chain, int s, int t) {
  if (s == chain.length()) return chain.btmp[s];
  return chain.xbar[s + 1] +
         std::max(chain.GradientAfter(t) + chain.ftmp[s], chain.GradientAfter(s) + chain.btmp[s]);
}

// The memory that the second move needs for the forward of stage j, the gradient apart.
inline int64_t SweepNeed(const Chain& chain, int s, int j) {
  return (j > s ? chain.x[j] : 0) + chain.x[j + 1] + chain.ftmp[j];
}

// Numbers the pairs s <= t, by t and then by s. (0, n + 1) gives the count.
inline size_t SubproblemIndex(size_t s, size_t t) { return t * (t + 1) / 2 + s; }

// The least time that every subproblem of a valid chain spends on recomputation, in every amount of
// memory up to `slots`. Whole times are summed exactly, and others as floats.
class RotorTable {
 public:
  RotorTable(const Chain& chain, int64_t slots);

  // Infinite if nothing fits.
  double At(int s, int t, int64_t memory) const;

  // The instruction set that the kernel runs with, such as "AVX2".
  static const char* Target();

 private:
  size_t subproblems_;
  size_t width_ = 0;
  // By tile of `width_` amounts of memory, then by subproblem, then by amount.
  std::variant<std::shared_ptr<float[]>, std::shared_ptr<double[]>> times_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RECOMPUTE_ROTOR_TABLE_H_

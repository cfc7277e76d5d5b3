// Finds the fastest sequence within a budget, among those that keep each checkpoint until its own
// backward. A budget includes the chain's input.
//
// It tabulates times for a number of memory slots. If those can count the chain's sizes exactly,
// the result is optimal. Otherwise the table of the discretized chain only ranks moves, and exact
// sizes say which fit: the result is never over budget, and is found whenever there is one.

#ifndef MESHPLAN_CORE_RECOMPUTE_ROTOR_H_
#define MESHPLAN_CORE_RECOMPUTE_ROTOR_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "core/recompute/chain.h"
#include "core/recompute/rotor_table.h"
#include "core/recompute/sequence.h"

namespace meshplan {

class Rotor {
 public:
  // For a valid chain, and budgets up to `max_budget`. By default, a table has up to 80 million
  // entries.
  Rotor(Chain chain, int64_t max_budget, std::optional<int64_t> slots = std::nullopt);

  int64_t min_budget() const { return chain_.x[0] + Of(0, chain_.length()).least.memory; }

  // Of Fe, Fn, CF, L and B.
  std::optional<Sequence> Fastest(int64_t budget) const;

 private:
  struct Way {
    int64_t memory = 0;
    double time = 0;  // Of recomputation.
  };
  // The two ends of a subproblem's trade of time for memory.
  struct Extremes {
    Way least;
    int64_t enough = 0;  // To recompute nothing.
  };
  // A subproblem that a move leaves, and how much of the memory it cannot have.
  struct Part {
    int s = 0, t = 0;
    int64_t taken = 0;
  };
  struct Move {
    int checkpoint = 0;  // 0 for the move that keeps everything.
    Way own;
    absl::Span<const Part> parts;
  };

  const Extremes& Of(int s, int t) const { return extremes_[SubproblemIndex(s, t)]; }
  Extremes FindExtremes(int s, int t) const;
  template <typename Visit>
  void ForEachMove(int s, int t, Visit visit) const;
  double Estimate(int s, int t, int64_t memory) const;
  Sequence Solve(int s, int t, int64_t memory) const;

  Chain chain_;
  std::vector<Extremes> extremes_;
  int64_t unit_ = 1, slots_ = 0;
  std::optional<RotorTable> table_;  // None if no budget is enough.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RECOMPUTE_ROTOR_H_

// Finds regions of any length and depth, by Rotor. They keep no results and offload nothing, so a
// tape with pins has none.
//
// Any tape becomes a chain. A stage ends wherever the least crosses between two costly steps, and
// all that crosses is the next one's input. Buffers that cross much of the tape, such as a U-Net's
// outer skips or an encoder's output, are no part of the chain: they count as live throughout.

#ifndef MESHPLAN_CORE_RECOMPUTE_NESTED_H_
#define MESHPLAN_CORE_RECOMPUTE_NESTED_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "core/recompute/chain.h"
#include "core/recompute/rotor.h"
#include "core/recompute/tape.h"

namespace meshplan {

class NestedSearch : public CheckpointSearch {
 public:
  explicit NestedSearch(const Tape& tape);

  std::optional<Recomputation> Fastest(int64_t budget) override;

 private:
  std::optional<Recomputation> FindSmallest() override;
  void MakeChain();
  std::optional<Recomputation> Solve(const Rotor& rotor, int64_t chain_budget) const;

  Tape tape_;               // With the long buffers in its steps' figures.
  std::vector<int> cuts_;   // The first step of each stage, and the end.
  int64_t base_bytes_ = 0;  // Live throughout, and left out of the chain.
  Chain chain_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RECOMPUTE_NESTED_H_

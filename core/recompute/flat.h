// Finds regions that are not nested, so that no step runs more than twice. It chooses where each
// begins and ends, which results it keeps, and whether it offloads.
//
// It is a dynamic program over the cuts of the tape. All that later steps need to know of earlier
// ones is how many bytes those hold, and which of the buffers that cross the cut are among them.
// So a skip connection is counted once, however many regions save it.

#ifndef MESHPLAN_CORE_RECOMPUTE_FLAT_H_
#define MESHPLAN_CORE_RECOMPUTE_FLAT_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "core/recompute/moves.h"
#include "core/recompute/tape.h"

namespace meshplan {

class FlatSearch : public CheckpointSearch {
 public:
  explicit FlatSearch(const Tape& tape);

  std::optional<Recomputation> Fastest(int64_t budget) override;

 private:
  enum class Goal { kTime, kPeak };

  std::optional<Recomputation> FindSmallest() override;
  void AddMoves(const std::vector<int>& cuts, size_t from);
  std::optional<Recomputation> Search(Goal goal, int64_t budget, size_t buckets) const;

  const Tape& tape_;
  const std::vector<std::vector<int>> crossings_ = tape_.Crossings();
  std::vector<std::vector<Move>> moves_;  // By the step at which they begin.
  size_t move_count_ = 0;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RECOMPUTE_FLAT_H_

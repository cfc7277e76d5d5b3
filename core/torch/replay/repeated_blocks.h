// Numbers the blocks of a micro-batch in which some pieces did not run, and took their events from
// a twin. A block is known by the piece and the pass that allocate it, and by how many those have
// allocated before. repeats.h says what a piece is.

#ifndef MESHPLAN_CORE_TORCH_REPLAY_REPEATED_BLOCKS_H_
#define MESHPLAN_CORE_TORCH_REPLAY_REPEATED_BLOCKS_H_

#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"
#include "core/memory/memory_event.h"

namespace meshplan {

class RepeatedBlocks {
 public:
  // `turns` has for each piece how many ran before its twin. A block that passes between pieces
  // within `reach` turns is taken to do so at the same distance in every repeat.
  RepeatedBlocks(std::vector<int> turns, int reach) : turns_(std::move(turns)), reach_(reach) {}

  // Each is called in the order of the events: first with all of a pass that ran, and then with all
  // that each piece has of them.
  void Learn(int piece, bool is_backward, absl::Span<const MemoryEvent> events);
  void Renumber(int piece, int twin, absl::Span<MemoryEvent> events);

  // Whether each free has found its block, and no more are left than were after the run. That fails
  // where a block's life depends on more than its neighbours.
  bool is_whole() const { return has_found_all_ && live_.size() == made_.size() - freed_; }

 private:
  using Name = std::tuple<int, bool, int>;

  std::vector<int> turns_;
  int reach_;
  absl::flat_hash_map<BlockId, Name> made_;  // In the run.
  size_t freed_ = 0;                         // Of those.
  absl::flat_hash_map<std::pair<int, bool>, int> counts_;
  absl::flat_hash_map<Name, MemoryEvent> live_;
  BlockId next_ = 0;  // Lower numbers belong to what was there before.
  bool has_found_all_ = true;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_REPLAY_REPEATED_BLOCKS_H_

#include "core/torch/replay/repeated_blocks.h"

#include <cstdlib>

namespace meshplan {

void RepeatedBlocks::Learn(int piece, bool is_backward, absl::Span<const MemoryEvent> events) {
  for (const MemoryEvent& event : events) {
    if (event.is_free) {
      freed_ += made_.count(event.block);
    } else {
      if (made_.empty()) next_ = event.block;
      made_[event.block] = {piece, is_backward, counts_[{piece, is_backward}]++};
    }
  }
}

void RepeatedBlocks::Renumber(int piece, int twin, absl::Span<MemoryEvent> events) {
  for (MemoryEvent& event : events) {
    const auto made = made_.find(event.block);
    if (made == made_.end()) {
      has_found_all_ &= piece == twin;
      continue;
    }
    Name name = made->second;
    int& maker = std::get<0>(name);
    const int distance = turns_[twin] - turns_[maker];
    if (std::abs(distance) <= reach_) maker = piece - distance;
    if (!event.is_free) {
      event.block = next_++;
      live_[name] = event;
    } else if (const auto live = live_.extract(name); live && live.mapped().bytes == event.bytes) {
      event.block = live.mapped().block;
    } else {
      has_found_all_ = false;
    }
  }
}

}  // namespace meshplan

#include "core/analysis/caching_allocator.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "core/analysis/checked.h"

namespace meshplan {
namespace {

// As in c10/core/AllocatorConfig.h.
constexpr int64_t kAlignmentBytes = 512, kLargestSmallBytes = 1 << 20;
constexpr int64_t kSmallPageBytes = 2 << 20, kLargePageBytes = 20 << 20;

class Pool {
 public:
  // Returns the block's address.
  int64_t Allocate(int64_t bytes) {
    auto best = holes_.end();
    for (auto hole = holes_.begin(); hole != holes_.end(); ++hole) {
      if (hole->bytes >= bytes && (best == holes_.end() || hole->bytes < best->bytes)) best = hole;
    }
    if (best == holes_.end()) {
      top_ = CheckedSum(top_, bytes);
      highest_top_ = std::max(highest_top_, top_);
      return top_ - bytes;
    }
    const int64_t address = std::exchange(best->address, best->address + bytes);
    best->bytes -= bytes;
    if (best->bytes == 0) holes_.erase(best);
    return address;
  }

  void Free(int64_t address, int64_t bytes) {
    auto hole = holes_.insert(std::ranges::lower_bound(holes_, address, {}, &Hole::address),
                              {address, bytes});
    if (hole + 1 != holes_.end() && hole->end() == hole[1].address) hole = JoinWithNext(hole);
    if (hole != holes_.begin() && hole[-1].end() == hole->address) hole = JoinWithNext(hole - 1);
    if (hole->end() != top_) return;
    top_ = hole->address;
    holes_.pop_back();
  }

  int64_t highest_top() const { return highest_top_; }

 private:
  struct Hole {
    int64_t address = 0, bytes = 0;

    int64_t end() const { return address + bytes; }
  };
  using Holes = std::vector<Hole>;

  Holes::iterator JoinWithNext(Holes::iterator hole) {
    hole->bytes += hole[1].bytes;
    return holes_.erase(hole + 1) - 1;
  }

  Holes holes_;  // By address. None touches another, or the top.
  int64_t top_ = 0, highest_top_ = 0;
};

}  // namespace

int64_t ReservedBytes(absl::Span<const MemoryEvent> events) {
  std::map<std::pair<Stream, int64_t>, Pool> pools;  // By stream and page size.
  std::vector<int64_t> addresses;                    // By block.
  for (const MemoryEvent& event : events) {
    const int64_t bytes = RoundUp(event.bytes, kAlignmentBytes);
    Pool& pool =
        pools[{event.stream, bytes <= kLargestSmallBytes ? kSmallPageBytes : kLargePageBytes}];
    if (event.is_free) {
      pool.Free(addresses[event.block], bytes);
    } else {
      addresses.resize(std::max<size_t>(addresses.size(), event.block + 1));
      addresses[event.block] = pool.Allocate(bytes);
    }
  }
  int64_t reserved_bytes = 0;
  for (const auto& [key, pool] : pools) {
    reserved_bytes = CheckedSum(reserved_bytes, RoundUp(pool.highest_top(), key.second));
  }
  return reserved_bytes;
}

}  // namespace meshplan

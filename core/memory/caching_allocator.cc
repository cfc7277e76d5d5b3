#include "core/memory/caching_allocator.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/base/checked.h"

namespace meshplan {
namespace {

// As in c10/core/AllocatorConfig.h.
constexpr int64_t kAlignmentBytes = 512, kLargestSmallBytes = 1 << 20;
constexpr int64_t kSmallPageBytes = 2 << 20, kLargePageBytes = 20 << 20;

}  // namespace

class CachingAllocator::Pool {
 public:
  // It has addresses for an eighth more than the device holds.
  Pool(int64_t page_bytes, int64_t device_bytes)
      : page_bytes_(page_bytes), addresses_(RoundUp(device_bytes + device_bytes / 8, page_bytes)) {}

  int64_t reserved_bytes() const { return reserved_bytes_; }

  // Returns the block's address.
  int64_t Allocate(int64_t bytes) {
    auto best = holes_.end();
    for (auto hole = holes_.begin(); hole != holes_.end(); ++hole) {
      if (hole->bytes < bytes || (best != holes_.end() && hole->bytes >= best->bytes)) continue;
      best = hole;
      if (best->bytes == bytes) break;
    }
    if (best == holes_.end() || FitsBetterOnTop(bytes, *best)) {
      top_ = CheckedSum(top_, bytes);
      reserved_bytes_ = std::max(reserved_bytes_, RoundUp(top_, page_bytes_));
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

 private:
  struct Hole {
    int64_t address = 0, bytes = 0;

    int64_t end() const { return address + bytes; }
  };
  using Holes = std::vector<Hole>;

  // The free pages on top count as a hole that reaches to the last address.
  bool FitsBetterOnTop(int64_t bytes, const Hole& hole) const {
    const int64_t free_bytes = reserved_bytes_ - top_;
    return bytes <= free_bytes && free_bytes < hole.bytes && addresses_ - top_ <= hole.bytes;
  }

  Holes::iterator JoinWithNext(Holes::iterator hole) {
    hole->bytes += hole[1].bytes;
    return holes_.erase(hole + 1) - 1;
  }

  int64_t page_bytes_, addresses_;
  Holes holes_;  // By address. None touches another, or the top.
  int64_t top_ = 0, reserved_bytes_ = 0;
};

CachingAllocator::CachingAllocator(int64_t device_bytes) {
  for (int stream = 0; stream < kStreams; ++stream) {
    pools_.emplace_back(kLargePageBytes, device_bytes);
    pools_.emplace_back(kSmallPageBytes, device_bytes);
  }
}

CachingAllocator::~CachingAllocator() = default;

void CachingAllocator::Play(absl::Span<const MemoryEvent> events) {
  for (const MemoryEvent& event : events) {
    const int64_t bytes = RoundUp(event.bytes, kAlignmentBytes);
    Pool& pool = pools_[2 * static_cast<int>(event.stream) + (bytes <= kLargestSmallBytes)];
    if (event.is_free) {
      pool.Free(addresses_[event.block], bytes);
    } else {
      addresses_.resize(std::max<size_t>(addresses_.size(), event.block + 1));
      addresses_[event.block] = pool.Allocate(bytes);
    }
  }
}

Reservation CachingAllocator::reservation() const {
  Reservation result = {.main_pool_bytes = pools_.front().reserved_bytes()};
  for (const Pool& pool : pools_)
    result.reserved_bytes = CheckedSum(result.reserved_bytes, pool.reserved_bytes());
  return result;
}

}  // namespace meshplan

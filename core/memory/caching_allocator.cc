#include "core/memory/caching_allocator.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "core/base/checked.h"

namespace meshplan {
namespace {

// As in c10/core/AllocatorConfig.h.
constexpr int64_t kAlignmentBytes = 512, kLargestSmallBytes = 1 << 20;
constexpr int64_t kSmallPageBytes = 2 << 20, kLargePageBytes = 20 << 20;

class Pool {
 public:
  // It has addresses for an eighth more than the device holds.
  Pool(int64_t page_bytes, int64_t device_bytes)
      : page_bytes_(page_bytes), addresses_(RoundUp(device_bytes + device_bytes / 8, page_bytes)) {}

  int64_t reserved_bytes() const { return reserved_bytes_; }

  // Returns the block's address.
  int64_t Allocate(int64_t bytes) {
    auto best = holes_.end();
    for (auto hole = holes_.begin(); hole != holes_.end(); ++hole) {
      if (hole->bytes >= bytes && (best == holes_.end() || hole->bytes < best->bytes)) best = hole;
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

}  // namespace

Reservation Reserve(absl::Span<const MemoryEvent> events, int64_t device_bytes) {
  std::map<std::pair<Stream, int64_t>, Pool> pools;  // By stream and page size.
  const auto pool_of = [&](Stream stream, int64_t page_bytes) -> Pool& {
    return pools.try_emplace({stream, page_bytes}, page_bytes, device_bytes).first->second;
  };
  std::vector<int64_t> addresses;  // By block.
  for (const MemoryEvent& event : events) {
    const int64_t bytes = RoundUp(event.bytes, kAlignmentBytes);
    Pool& pool =
        pool_of(event.stream, bytes <= kLargestSmallBytes ? kSmallPageBytes : kLargePageBytes);
    if (event.is_free) {
      pool.Free(addresses[event.block], bytes);
    } else {
      addresses.resize(std::max<size_t>(addresses.size(), event.block + 1));
      addresses[event.block] = pool.Allocate(bytes);
    }
  }
  Reservation result = {.main_pool_bytes =
                            pool_of(Stream::kCompute, kLargePageBytes).reserved_bytes()};
  for (const auto& [key, pool] : pools) {
    result.reserved_bytes = CheckedSum(result.reserved_bytes, pool.reserved_bytes());
  }
  return result;
}

}  // namespace meshplan

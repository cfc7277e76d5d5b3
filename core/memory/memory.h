// An account of one device's live bytes, by kind. The fake device allocates from it, and so do the
// models of FSDP2 and of the optimizer. It can also list each allocation and free as an event.

#ifndef MESHPLAN_CORE_MEMORY_MEMORY_H_
#define MESHPLAN_CORE_MEMORY_MEMORY_H_

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "core/memory/memory_event.h"
#include "core/runner/replay.h"

namespace meshplan {

// Kind by kind. They throw if the total overflows.
MemoryByKind& operator+=(MemoryByKind& sum, const MemoryByKind& term);
MemoryByKind& operator-=(MemoryByKind& sum, const MemoryByKind& term);
inline MemoryByKind operator+(MemoryByKind sum, const MemoryByKind& term) { return sum += term; }
inline MemoryByKind operator-(MemoryByKind sum, const MemoryByKind& term) { return sum -= term; }

// The account of one device's live bytes. It must outlive its blocks.
class Memory {
 public:
  using Kind = int64_t MemoryByKind::*;

  // Bytes that are live as long as this object. A default or moved-from one has none.
  class Block {
   public:
    Block() = default;
    Block(Block&& other) noexcept;
    Block& operator=(Block&& other) noexcept;
    ~Block();

    explicit operator bool() const { return memory_ != nullptr; }
    int64_t bytes() const { return bytes_; }
    void Relabel(Kind kind);

   private:
    friend class Memory;

    Memory* memory_ = nullptr;
    Kind kind_ = nullptr;
    int64_t bytes_ = 0;
    int64_t window_ = 0;
    BlockId id_ = 0;
    Stream stream_ = Stream::kCompute;
  };

  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  // Throws if the live bytes overflow.
  Block Allocate(int64_t bytes, Kind kind = &MemoryByKind::activation_bytes,
                 Stream stream = Stream::kCompute);

  // From now on it lists its events. `TakeEvents` returns those since its last call.
  void ListEvents() { lists_events_ = true; }
  std::vector<MemoryEvent> TakeEvents() { return std::exchange(events_, {}); }

  const MemoryByKind& live() const { return live_; }
  int64_t live_bytes() const { return live_.total(); }

  // What was live when the total was largest since the last call.
  MemoryByKind TakePeak() { return std::exchange(peak_, live_); }

  // The largest total at any call of `Settle`, which leaves out what lived only between two.
  int64_t settled_peak_bytes() const { return settled_peak_bytes_; }
  void Settle() { settled_peak_bytes_ = std::max(settled_peak_bytes_, live_bytes()); }

  // The most bytes that were live at once among those allocated since the last `StartWindow`.
  int64_t window_live_bytes() const { return window_live_bytes_; }
  int64_t window_peak_bytes() const { return window_peak_bytes_; }
  void StartWindow();

 private:
  void Free(const Block& block);
  void List(const Block& block, bool is_free);

  MemoryByKind live_, peak_;
  int64_t settled_peak_bytes_ = 0;
  int64_t window_ = 0, window_live_bytes_ = 0, window_peak_bytes_ = 0;
  bool lists_events_ = false;
  BlockId next_id_ = 0;
  std::vector<MemoryEvent> events_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MEMORY_MEMORY_H_

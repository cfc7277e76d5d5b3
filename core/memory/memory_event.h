// What a device's memory is asked for, in the host's order. A `Memory` writes these events, and
// the model of the caching allocator reads them.

#ifndef MESHPLAN_CORE_MEMORY_MEMORY_EVENT_H_
#define MESHPLAN_CORE_MEMORY_MEMORY_EVENT_H_

#include <cstdint>

namespace meshplan {

// The CUDA stream that is current at an allocation. All but the first are FSDP2's.
enum class Stream : uint8_t { kCompute, kAllGather, kReduceScatter, kAllReduce };
inline constexpr int kStreams = static_cast<int>(Stream::kAllReduce) + 1;

using BlockId = int;  // A `Memory` numbers its blocks from 0, and never uses a number again.

// A block is allocated at most once, and then freed at most once. No event has 0 bytes.
struct MemoryEvent {
  int64_t bytes = 0;
  BlockId block = 0;
  Stream stream = Stream::kCompute;
  bool is_free = false;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MEMORY_MEMORY_EVENT_H_

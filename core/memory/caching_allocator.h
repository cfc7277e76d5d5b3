// A model of PyTorch's caching allocator for CUDA, with the expandable segments that the client
// turns on.
//
// The allocator keeps what it has once taken from the driver, so it reserves more than is live.
// Each stream has a pool for blocks of up to 1 MiB and one for larger ones. A pool is one range of
// addresses that grows by pages. A block goes into the smallest hole that holds it, or else on top:
//
//     allocate a, b and c    aaaabbbbcc
//     free b                 aaaa....cc
//     allocate 5 bytes       aaaa....ccddddd     11 bytes are live, and 15 reserved

#ifndef MESHPLAN_CORE_MEMORY_CACHING_ALLOCATOR_H_
#define MESHPLAN_CORE_MEMORY_CACHING_ALLOCATOR_H_

#include <cstdint>
#include <limits>
#include <vector>

#include "absl/types/span.h"
#include "core/memory/memory_event.h"
#include "core/runner/replay.h"

namespace meshplan {

struct GpuMemory {
  int64_t total_bytes = std::numeric_limits<int64_t>::max() / 2;
  int64_t blas_workspace_bytes = 0;  // cuBLAS holds so many for each thread that calls it.
};

class CachingAllocator {
 public:
  // The device's size bears on where blocks go, but it never runs out.
  explicit CachingAllocator(int64_t device_bytes);
  ~CachingAllocator();

  // They throw if a size overflows.
  void Play(absl::Span<const MemoryEvent> events);
  Reservation reservation() const;

 private:
  class Pool;

  std::vector<Pool> pools_;         // For each stream, that of large blocks and that of small ones.
  std::vector<int64_t> addresses_;  // By block.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MEMORY_CACHING_ALLOCATOR_H_

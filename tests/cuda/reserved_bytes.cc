// reserved_bytes: reads a device's bytes, and then lines of "BLOCK STREAM BYTES", with negative
// bytes for a free. It prints what the model of the caching allocator reserves, in all and in its
// main pool.

#include <cstdlib>
#include <iostream>
#include <vector>

#include "core/memory/caching_allocator.h"

int main() {
  std::vector<meshplan::MemoryEvent> events;
  meshplan::BlockId block = 0;
  int stream = 0;
  int64_t device_bytes = 0;
  std::cin >> device_bytes;
  for (int64_t bytes = 0; std::cin >> block >> stream >> bytes;) {
    events.push_back({std::abs(bytes), block, static_cast<meshplan::Stream>(stream), bytes < 0});
  }
  meshplan::CachingAllocator allocator(device_bytes);
  allocator.Play(events);
  const meshplan::Reservation found = allocator.reservation();
  std::cout << found.reserved_bytes << ' ' << found.main_pool_bytes << '\n';
}

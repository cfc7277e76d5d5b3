// reserved_bytes: reads lines of "BLOCK STREAM BYTES", with negative bytes for a free, and prints
// what the model of the caching allocator reserves for them.

#include <cstdlib>
#include <iostream>
#include <vector>

#include "core/analysis/caching_allocator.h"

int main() {
  std::vector<meshplan::MemoryEvent> events;
  meshplan::BlockId block = 0;
  int stream = 0;
  for (int64_t bytes = 0; std::cin >> block >> stream >> bytes;) {
    events.push_back({std::abs(bytes), block, static_cast<meshplan::Stream>(stream), bytes < 0});
  }
  std::cout << meshplan::ReservedBytes(events) << '\n';
}

// Checkpoint regions: the parts of a forward pass that are run again in backward, or whose saved
// tensors wait in host memory.

#ifndef MESHPLAN_CORE_PROGRAM_REGION_H_
#define MESHPLAN_CORE_PROGRAM_REGION_H_

#include <bit>
#include <cstdint>
#include <vector>

namespace meshplan {

// A run of a forward pass whose activations do not simply wait on the device for backward. Its
// owner says what `begin` and `end` count: nodes or segments.
//
// In a list, two regions are disjoint or nested, and they are sorted by `begin`, the outer first.
// Only an outermost region offloads.
struct Region {
  int begin = 0, end = 0;
  // It saves only its inputs. When backward first needs anything else, it runs again up to its last
  // saved tensor, and then the regions inside it take effect.
  bool recompute = true;
  // What it saves goes to host memory when it ends, and comes back when backward needs it.
  bool offload = false;

  bool Holds(int position) const { return begin <= position && position < end; }
  bool operator==(const Region&) const = default;
};

// The host memory that an offloaded storage takes. PyTorch pins whole powers of two.
inline int64_t PinnedBytes(int64_t bytes) {
  return bytes > int64_t{1} << 62 ? bytes : static_cast<int64_t>(std::bit_ceil<uint64_t>(bytes));
}

// What a step recomputes and offloads, by node.
struct Checkpoints {
  std::vector<Region> regions;
  // In order, the nodes whose matmul and attention kernels keep their results, and so do not run
  // again. Each is in one region.
  std::vector<int> keep;

  bool operator==(const Checkpoints&) const = default;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PROGRAM_REGION_H_

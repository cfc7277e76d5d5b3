// What the searches for checkpoint regions work on: one training step as sizes and times, without
// tensors or operators. Sizes are bytes on one device, and times are seconds for one micro-batch.

#ifndef MESHPLAN_CORE_RECOMPUTE_TAPE_H_
#define MESHPLAN_CORE_RECOMPUTE_TAPE_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "core/program/region.h"

namespace meshplan {

// One training step in which nothing is recomputed or offloaded, as steps and the buffers that they
// make in forward. Regions change only how long those buffers live. All other memory, such as
// parameters and gradients, is the same under any regions, and is in the steps' figures.
struct Tape {
  static constexpr int kNever = 1 << 30;

  struct Buffer {
    int64_t bytes = 0;
    int first = 0, last = 0;   // The step that makes it, and the last whose forward reads it.
    int first_saver = kNever;  // The backward of this step frees it.
  };

  struct Step {
    // Indices into `buffers`.
    std::vector<int> reads, saves;
    std::vector<int> results;  // Of its costly kernels. A region can keep them.

    double seconds = 0;         // Of its forward.
    double costly_seconds = 0;  // Of those, the ones that keeping the results saves.
    double saving_seconds = 0;  // Those up to its last save, where a recomputation may stop.
    double flop = 0;            // Of its costly kernels.
    bool is_costly = false;     // It has a matmul or an attention.
    bool saves_any = false;     // A parameter, say, if not a buffer.
    bool saves_late = false;    // Its last save comes after its costly kernels.

    // The most that is live besides the tape's earlier buffers, in its forward; and how much of
    // that it allocates itself.
    int64_t forward_bytes = 0, own_bytes = 0;
    // What is live besides saved buffers when its backward starts, and at most while it runs.
    int64_t arrival_bytes = 0, backward_bytes = 0;

    // Steps of one segment have their parameters at the same times. To run them again from another
    // segment's backward takes a gather.
    int segment = 0;
    double gather_seconds = 0;  // For the parameters that it is the first to read.
    int64_t gather_bytes = 0;   // For all of its segment.

    // Set if a region may begin or end just before it: the time that this adds.
    std::optional<double> cut_seconds;
    // Set if the user has fixed it for the segment. Then a segment that recomputes is one region.
    std::optional<bool> recompute, offload;
    bool is_kept = false;  // In such a region.
  };

  std::vector<Buffer> buffers;  // Sorted by `first`.
  std::vector<Step> steps;
  int64_t host_bytes = 0;       // How much may be offloaded.
  double offload_seconds = 0;   // To take one buffer to the host and back,
  double seconds_per_byte = 0;  // and each of its bytes.

  int size() const { return static_cast<int>(steps.size()); }
  int64_t Bytes(absl::Span<const int> some) const;
  double ForwardSeconds() const;

  // The same tape on a device that is very slow at costly kernels, and equally slow at all.
  Tape CountingFlop() const;

  // The buffers that steps from `begin` to before `end` make are a run of indices.
  int FirstBufferFrom(int step) const;

  // For each step and for the end, the earlier buffers that it or a later step reads, in order.
  std::vector<std::vector<int>> Crossings() const;
};

// Checkpoints over a tape's steps, and what a search expects of them.
struct Recomputation {
  Checkpoints checkpoints;
  double seconds = 0;  // More than the tape takes.
  int64_t peak_bytes = 0;
};

// A search for checkpoints on one tape, which it refers to.
class CheckpointSearch {
 public:
  virtual ~CheckpointSearch() = default;

  virtual std::optional<Recomputation> Fastest(int64_t budget) = 0;

  const std::optional<Recomputation>& Smallest() {
    if (!smallest_) smallest_.emplace(FindSmallest());
    return *smallest_;
  }

 private:
  virtual std::optional<Recomputation> FindSmallest() = 0;

  std::optional<std::optional<Recomputation>> smallest_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RECOMPUTE_TAPE_H_

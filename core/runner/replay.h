// What running a program for a whole step showed. All sizes are bytes on one device: the first of
// its mesh, whose shards are the largest.

#ifndef MESHPLAN_CORE_RUNNER_REPLAY_H_
#define MESHPLAN_CORE_RUNNER_REPLAY_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "core/runner/optimizers.h"
#include "core/runner/trace.h"

namespace meshplan {

// Live bytes on one device. The API's message of this name describes the kinds.
struct MemoryByKind {
  int64_t parameter_bytes = 0;
  int64_t gradient_bytes = 0;
  int64_t optimizer_bytes = 0;
  int64_t input_bytes = 0;
  int64_t activation_bytes = 0;
  int64_t gathered_bytes = 0;
  int64_t workspace_bytes = 0;

  int64_t total() const {
    return parameter_bytes + gradient_bytes + optimizer_bytes + input_bytes + activation_bytes +
           gathered_bytes + workspace_bytes;
  }
  bool operator==(const MemoryByKind&) const = default;
};

// What happened in one segment: its work for one micro-batch, and its peaks over all of them. What
// its groups copy and send is no part of its work, and neither is adding to a gradient.
struct SegmentReplay {
  Work forward, backward;
  Work weights;  // For the gradients that its backward has deferred.
  // Of the regions that its backward ran again, and the groups that they had to gather.
  Work recompute;
  std::vector<int> regathered;
  MemoryByKind forward_peak, backward_peak;
};

// What CUDA's caching allocator needs for a job.
struct Reservation {
  int64_t reserved_bytes = 0;   // The most that it holds.
  int64_t main_pool_bytes = 0;  // Of those, in the pool for large blocks on the compute stream.
};

// What happened in a steady step of a program, on the device that holds the most.
struct Replay {
  MemoryByKind peak;
  std::vector<MemoryByKind> mesh_peaks;  // The same within each mesh of the pipeline.
  SegmentReplay prologue;
  std::vector<Work> stage_prologues;  // By stage, for one micro-batch.
  std::vector<SegmentReplay> segments;
  MemoryByKind update_peak;
  int64_t offloaded_bytes = 0, offloaded_storages = 0;  // For one micro-batch.
  int64_t host_bytes = 0;  // The most for those in flight, and for the parameters on the host.
  std::vector<Graph> unmeasured;          // As in a trace.
  std::vector<Reservation> reservations;  // By mesh, where they were asked for.
};

// The replay of a program with one stage and no regions, node by node. Of several micro-batches, it
// describes the one that needs the most memory.
struct Recording {
  // All the nodes of a segment that have one origin.
  struct Node {
    // Only storages that the segments make are listed.
    std::vector<StorageId> used, saved;
    std::vector<StorageId> results;  // Of its matmul and attention kernels, if they stay unchanged.
    Work forward;
    std::optional<size_t> saving_kernels;  // If it saves anything, how many come before the last.
    // Live bytes at the start of its forward and backward, and at most in each. 0 if it has none.
    int64_t forward_start = 0, forward_peak = 0, backward_start = 0, backward_peak = 0;
  };

  Replay replay;
  std::vector<Node> nodes;             // By origin.
  std::vector<int64_t> storage_bytes;  // By StorageId.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RUNNER_REPLAY_H_

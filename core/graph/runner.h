#ifndef MESHPLAN_CORE_GRAPH_RUNNER_H_
#define MESHPLAN_CORE_GRAPH_RUNNER_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/graph/program.h"
#include "core/graph/trace.h"

namespace meshplan {

// PyTorch's stock optimizers with their default options, so SGD has no momentum.
enum class Optimizer { kAdamW, kSgd, kNone };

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
};

// The work of a segment's graph. What its groups copy and send is not part of it.
struct SegmentWork {
  Work forward, recompute, backward;
};

// What happened in a steady step of a program, on the device that holds the most.
struct Replay {
  MemoryByKind peak;
  Work prologue;
  std::vector<SegmentWork> segments;
  std::vector<Graph> unmeasured;  // As in a trace.
};

// Runs graphs and programs for one type of device. The planner knows LibTorch only through this.
// Not thread-safe.
class Runner {
 public:
  virtual ~Runner() = default;

  // A node that cannot run is an INVALID_ARGUMENT that names it.
  virtual absl::StatusOr<Trace> TraceGraph(const Graph& graph) = 0;

  // Forward, backward and the optimizer's step, as the client runs them.
  virtual absl::StatusOr<Replay> ReplayProgram(const Program& program, Optimizer optimizer) = 0;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_GRAPH_RUNNER_H_

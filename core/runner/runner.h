// The interface through which the planner runs graphs and programs. core/torch implements it, so
// nothing else needs LibTorch.

#ifndef MESHPLAN_CORE_RUNNER_RUNNER_H_
#define MESHPLAN_CORE_RUNNER_RUNNER_H_

#include <string>

#include "absl/status/statusor.h"
#include "core/base/memo.h"
#include "core/graph/graph.h"
#include "core/graph/key.h"
#include "core/program/program.h"
#include "core/runner/replay.h"
#include "core/runner/trace.h"

namespace meshplan {

// Runs graphs and programs for one type of device. The planner knows LibTorch only through this.
// Thread-safe.
class Runner {
 public:
  virtual ~Runner() = default;

  // A node that cannot run is an INVALID_ARGUMENT that names it.
  virtual absl::StatusOr<Trace> TraceGraph(const Graph& graph) = 0;

  // The same for a graph of a few nodes, which the searches of one request meet again and again.
  const absl::StatusOr<Trace>& TraceOnce(const Graph& graph) {
    return traces_.Get(Key().Add(graph).bytes(), [&] { return TraceGraph(graph); });
  }

  // Forward, backward and the optimizer's step, as the client runs them.
  virtual absl::StatusOr<Replay> ReplayProgram(const Program& program, Optimizer optimizer) = 0;
  virtual absl::StatusOr<Recording> RecordProgram(const Program& program, Optimizer optimizer) = 0;

  // A replay with its reservations, which takes several times as long. It may use so many threads.
  virtual absl::StatusOr<Replay> ReserveProgram(const Program& program, Optimizer optimizer,
                                                int threads) = 0;

 private:
  Memo<std::string, absl::StatusOr<Trace>> traces_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RUNNER_RUNNER_H_

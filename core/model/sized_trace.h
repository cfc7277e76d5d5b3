// Adds to a trace what differs between batches. LibTorch runs the largest batch, and the graph says
// which sizes its shapes are the bounds of.

#ifndef MESHPLAN_CORE_MODEL_SIZED_TRACE_H_
#define MESHPLAN_CORE_MODEL_SIZED_TRACE_H_

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/runner/runner.h"
#include "core/runner/trace.h"

namespace meshplan {

// A trace in which each value's type has its `sizes`. The error names a node whose `shapes` are not
// what it returns.
absl::StatusOr<Trace> SizedTrace(const Graph& graph, Runner& runner);

// Refuses a side value that needs a count of something that depends on parameters. Side values are
// computed first.
absl::Status CheckCounts(const Graph& graph, const Symbols& symbols);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_SIZED_TRACE_H_

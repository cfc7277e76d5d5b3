// What one forward and backward pass of a graph showed about each value and node. Memory is counted
// by storage, so a view takes no bytes of its own.

#ifndef MESHPLAN_CORE_RUNNER_TRACE_H_
#define MESHPLAN_CORE_RUNNER_TRACE_H_

#include <cstdint>
#include <vector>

#include "core/graph/graph.h"
#include "core/runner/measurement.h"
#include "core/runner/work.h"

namespace meshplan {

using StorageId = int;  // An index into Trace::storage_bytes.

struct ValueTrace {
  TensorType type;  // Always with strides.
  bool requires_grad = false;
  StorageId storage = 0;  // Views and in-place results have that of their operand.
};

struct NodeTrace {
  // Every argument of the schema, in its order, with its name, and with defaults filled in.
  // A lone integer that stands for a list of fixed length is that list.
  std::vector<Argument> args;
  std::vector<StorageId> saved;    // Kept for backward, parameters' too, each once.
  int64_t internal_bytes = 0;      // Of those among them that hold no operand and no output.
  std::vector<StorageId> written;  // Of the operands that the schema says it writes.
  bool is_pointwise = false;
  bool is_random = false;  // It ran a kernel that draws random numbers.
  Work forward, backward;
  // The most bytes that its backward needs at once: incoming gradients, and all that it allocates.
  int64_t backward_bytes = 0;
  int64_t passing_bytes = 0;  // The most that its forward holds only while it runs.
  // If set, it is in the runner's calibration, and `saved` comes from it.
  const Measurement* measurement = nullptr;
};

// What happened in one forward and backward pass of a graph. Backward starts from every output
// that requires a gradient.
struct Trace {
  std::vector<ValueTrace> values;  // By ValueId.
  std::vector<NodeTrace> nodes;    // By NodeId.
  std::vector<int64_t> storage_bytes;
  // With the inputs, and with gradients that start as none. Of what is live only inside a kernel,
  // it has just what was measured.
  int64_t peak_bytes = 0;
  std::vector<Graph> unmeasured;  // The distinct calls that the runner's calibration lacks.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RUNNER_TRACE_H_

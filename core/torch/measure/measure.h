// Measures the time and the memory of one operator call on a real device.

#ifndef MESHPLAN_CORE_TORCH_MEASURE_MEASURE_H_
#define MESHPLAN_CORE_TORCH_MEASURE_MEASURE_H_

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/runner/measurement.h"
#include "core/torch/measure/hardware.h"

namespace meshplan {

// Runs a call's forward and backward on real tensors with made-up values. `call` is valid, and from
// `CallOf`. A call that cannot run, or does not fit, is INVALID_ARGUMENT. A process measures one
// call at a time.
absl::StatusOr<Measurement> Measure(const Graph& call, const Hardware& hardware);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_MEASURE_MEASURE_H_

// Runs a graph forward and backward on the fake device, and notes what each node makes, saves and
// computes.

#ifndef MESHPLAN_CORE_TORCH_FAKE_TRACER_H_
#define MESHPLAN_CORE_TORCH_FAKE_TRACER_H_

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/runner/trace.h"

namespace meshplan {

// Runner::TraceGraph on a fake device of this type.
absl::StatusOr<Trace> TraceOnFakeDevice(const Graph& graph, DeviceType device,
                                        const Calibration* calibration);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_FAKE_TRACER_H_

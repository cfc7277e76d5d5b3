#ifndef MESHPLAN_CORE_ANALYSIS_TRACER_H_
#define MESHPLAN_CORE_ANALYSIS_TRACER_H_

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/graph/trace.h"

namespace meshplan {

// Runner::TraceGraph on a fake device of this type.
absl::StatusOr<Trace> TraceOnFakeDevice(const Graph& graph, DeviceType device,
                                        const Calibration* calibration);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_ANALYSIS_TRACER_H_

#include "core/planner/cost/calibrate.h"

#include <algorithm>
#include <utility>

#include "core/cluster/timing.h"

namespace meshplan {

Calibration Calibrate(std::vector<Measurement> measurements, const Device& device, Runner& runner) {
  const Timing timing({.device = device}, {1});
  const auto scale = [&](const PassMeasurement& pass, const Work& work) {
    return work.kernels.empty() ? 1 : pass.seconds / timing.KernelSeconds(work);
  };
  Calibration calibration;
  for (Measurement& measurement : measurements) {
    const absl::StatusOr<Trace> trace = runner.TraceGraph(measurement.call);
    if (!trace.ok()) continue;
    const NodeTrace& node = trace->nodes.front();
    Calibration::Entry entry{
        .forward_scale = scale(measurement.forward, node.forward),
        .backward_scale = scale(measurement.backward, node.backward),
        .unseen_bytes = std::max<int64_t>(measurement.internal_bytes - node.internal_bytes, 0)};
    entry.measurement = std::move(measurement);
    calibration.Add(std::move(entry));
  }
  return calibration;
}

}  // namespace meshplan

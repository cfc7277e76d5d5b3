#include "core/analysis/fake_runner.h"

#include "core/analysis/replay/replay.h"
#include "core/analysis/tracer.h"

namespace meshplan {
namespace {

class FakeRunner : public Runner {
 public:
  FakeRunner(DeviceType device, const Calibration* calibration)
      : device_(device), calibration_(calibration) {}

  absl::StatusOr<Trace> TraceGraph(const Graph& graph) override {
    return TraceOnFakeDevice(graph, device_, calibration_);
  }

  absl::StatusOr<Replay> ReplayProgram(const Program& program, Optimizer optimizer) override {
    return ReplayOnFakeDevice(program, optimizer, device_, calibration_);
  }

  absl::StatusOr<Recording> RecordProgram(const Program& program, Optimizer optimizer) override {
    return RecordOnFakeDevice(program, optimizer, device_, calibration_);
  }

 private:
  DeviceType device_;
  const Calibration* calibration_;
};

}  // namespace

std::unique_ptr<Runner> MakeFakeRunner(DeviceType device, const Calibration* calibration) {
  return std::make_unique<FakeRunner>(device, calibration);
}

}  // namespace meshplan

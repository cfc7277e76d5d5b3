#include "core/torch/fake_runner.h"

#include "core/torch/fake/tracer.h"
#include "core/torch/replay/replay.h"

namespace meshplan {
namespace {

class FakeRunner : public Runner {
 public:
  explicit FakeRunner(const ReplayDevice& device) : device_(device) {}

  absl::StatusOr<Trace> TraceGraph(const Graph& graph) override {
    return TraceOnFakeDevice(graph, device_.type, device_.calibration);
  }

  absl::StatusOr<Replay> ReplayProgram(const Program& program, Optimizer optimizer) override {
    return ReplayOnFakeDevice(program, optimizer, device_);
  }

  absl::StatusOr<Recording> RecordProgram(const Program& program, Optimizer optimizer) override {
    return RecordOnFakeDevice(program, optimizer, device_);
  }

  absl::StatusOr<Replay> ReserveProgram(const Program& program, Optimizer optimizer,
                                        int threads) override {
    return ReserveOnFakeDevice(program, optimizer, device_, threads);
  }

 private:
  ReplayDevice device_;
};

}  // namespace

std::unique_ptr<Runner> MakeFakeRunner(DeviceType device, const Calibration* calibration,
                                       GpuMemory memory) {
  return std::make_unique<FakeRunner>(ReplayDevice{device, calibration, memory});
}

}  // namespace meshplan

#include "core/analysis/fake_runner.h"

#include "core/analysis/replay/replay.h"
#include "core/analysis/tracer.h"

namespace meshplan {
namespace {

class FakeRunner : public Runner {
 public:
  explicit FakeRunner(DeviceType device) : device_(device) {}

  absl::StatusOr<Trace> TraceGraph(const Graph& graph) override {
    return TraceOnFakeDevice(graph, device_);
  }

  absl::StatusOr<Replay> ReplayProgram(const Program& program, Optimizer optimizer) override {
    return ReplayOnFakeDevice(program, optimizer, device_);
  }

 private:
  DeviceType device_;
};

}  // namespace

std::unique_ptr<Runner> MakeFakeRunner(DeviceType device) {
  return std::make_unique<FakeRunner>(device);
}

}  // namespace meshplan

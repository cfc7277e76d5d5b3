#include "core/torch/measure/real_device.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <algorithm>
#include <chrono>

namespace meshplan {
namespace {

// The CPU has no statistics, but its allocator reports to a node_costs.
struct Account : c10::MemoryReportingInfoBase {
  void reportMemoryUsage(void* /*address*/, int64_t bytes, size_t /*allocated*/,
                         size_t /*reserved*/, c10::Device /*device*/) override {
    live += bytes;
    peak = std::max(peak, live);
  }
  bool memoryProfilingEnabled() const override { return true; }

  int64_t live = 0, peak = 0;
};

class RealCpu : public RealDevice {
 public:
  int64_t live_bytes() const override { return account_->live; }
  int64_t peak_bytes() const override { return account_->peak; }
  void ResetPeak() override { account_->peak = account_->live; }

  double Seconds(absl::FunctionRef<void()> body) override {
    const auto start = std::chrono::steady_clock::now();
    body();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

 private:
  const std::shared_ptr<Account> account_ = std::make_shared<Account>();
  const c10::DebugInfoGuard reporting_{c10::DebugInfoKind::PROFILER_STATE, account_};
};

// A GPU, or any other device that has PyTorch's accelerator interface.
class Accelerator : public RealDevice {
 public:
  explicit Accelerator(c10::Device device) : device_(device), current_(device) {}

  int64_t live_bytes() const override { return Requested().current; }
  int64_t peak_bytes() const override { return Requested().peak; }
  void ResetPeak() override { at::accelerator::resetPeakStats(device_.index()); }

  double Seconds(absl::FunctionRef<void()> body) override {
    // Only events with this flag keep the time.
    c10::Event start(device_.type(), c10::EventFlag::BACKEND_DEFAULT);
    c10::Event end(device_.type(), c10::EventFlag::BACKEND_DEFAULT);
    const c10::Stream stream = at::accelerator::getCurrentStream(device_.index());
    start.record(stream);
    body();
    end.record(stream);
    end.synchronize();
    return start.elapsedTime(end) / 1000;
  }

 private:
  c10::CachingAllocator::Stat Requested() const {
    return at::accelerator::getDeviceStats(device_.index()).requested_bytes[0];
  }

  const c10::Device device_;
  const c10::DeviceGuard current_;
};

}  // namespace

std::unique_ptr<RealDevice> RealDevice::Watch(c10::Device device) {
  if (device.is_cpu()) return std::make_unique<RealCpu>();
  return std::make_unique<Accelerator>(device);
}

}  // namespace meshplan

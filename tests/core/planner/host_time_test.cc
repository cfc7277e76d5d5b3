#include "core/planner/cost/host_time.h"

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "gtest/gtest.h"

namespace meshplan {
namespace {

using Stretches = std::vector<std::pair<int, int>>;  // The ticks of the host and of the device.

// The host queues each stretch in a thousand equal kernels, which the device runs in order.
double FinishOfQueue(const Stretches& stretches) {
  constexpr int kKernels = 1000;
  double host = 0, device = 0;
  for (const auto& [queuing, running] : stretches) {
    for (int kernel = 0; kernel < kKernels; ++kernel) {
      host += 1.0 * queuing / kKernels;
      device = std::max(device, host) + 1.0 * running / kKernels;
    }
  }
  return device;
}

TEST(Clocks, FinishWhenAQueueOfKernelsDoes) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 100; ++trial) {
    Stretches stretches(1 + random() % 6);
    Clocks clocks;
    for (auto& [queuing, running] : stretches) {
      queuing = static_cast<int>(random() % 10);
      running = static_cast<int>(random() % 10);
      clocks = clocks.Then(Clocks::Of(queuing, running));
    }
    EXPECT_NEAR(clocks.finish, FinishOfQueue(stretches), 0.01);
  }
}

}  // namespace
}  // namespace meshplan

// Replay runs a program on the fake device as the client will run it on a real one. A plan's
// promise comes from here, and never from the search's estimates.

#ifndef MESHPLAN_CORE_TORCH_REPLAY_REPLAY_H_
#define MESHPLAN_CORE_TORCH_REPLAY_REPLAY_H_

#include "absl/status/statusor.h"
#include "core/memory/caching_allocator.h"
#include "core/program/program.h"

namespace meshplan {

// What a replay knows of its device.
struct ReplayDevice {
  DeviceType type = DeviceType::kCpu;
  const Calibration* calibration = nullptr;
  GpuMemory memory;
};

// Runner::ReplayProgram on a fake device. It is the twin of the Python client's `_runtime/step`,
// and must allocate and free in the same order. It stands for the first rank of each mesh, whose
// shards are the largest. LibTorch runs one micro-batch, however many there are. `skips_repeats`
// changes only how long it takes.
absl::StatusOr<Replay> ReplayOnFakeDevice(const Program& program, Optimizer optimizer,
                                          const ReplayDevice& device, bool skips_repeats = true);

absl::StatusOr<Recording> RecordOnFakeDevice(const Program& program, Optimizer optimizer,
                                             const ReplayDevice& device, bool skips_repeats = true);

absl::StatusOr<Replay> ReserveOnFakeDevice(const Program& program, Optimizer optimizer,
                                           const ReplayDevice& device, int threads,
                                           bool skips_repeats = true);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_REPLAY_REPLAY_H_

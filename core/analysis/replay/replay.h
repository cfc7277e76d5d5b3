#ifndef MESHPLAN_CORE_ANALYSIS_REPLAY_REPLAY_H_
#define MESHPLAN_CORE_ANALYSIS_REPLAY_REPLAY_H_

#include "absl/status/statusor.h"
#include "core/graph/program.h"
#include "core/graph/runner.h"

namespace meshplan {

// Runner::ReplayProgram on a fake device of this type. It is the twin of the Python client's
// `_apply` package, and must allocate and free in the same order. It stands for the first rank of
// each mesh, whose shards are the largest. LibTorch runs one micro-batch, however many there are.
// `skips_repeats` changes only how long it takes.
absl::StatusOr<Replay> ReplayOnFakeDevice(const Program& program, Optimizer optimizer,
                                          DeviceType device, const Calibration* calibration,
                                          bool skips_repeats = true);

absl::StatusOr<Recording> RecordOnFakeDevice(const Program& program, Optimizer optimizer,
                                             DeviceType device, const Calibration* calibration,
                                             bool skips_repeats = true);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_ANALYSIS_REPLAY_REPLAY_H_

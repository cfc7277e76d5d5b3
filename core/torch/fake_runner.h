// The implementation of `Runner`, on LibTorch.

#ifndef MESHPLAN_CORE_TORCH_FAKE_RUNNER_H_
#define MESHPLAN_CORE_TORCH_FAKE_RUNNER_H_

#include <memory>

#include "core/graph/tensor_type.h"
#include "core/memory/caching_allocator.h"
#include "core/runner/runner.h"

namespace meshplan {

// A runner on a fake device: tensors have no data, but PyTorch takes them for tensors of this
// device, and so picks its kernels and saves what it would save there. CUDA is Ampere or later.
//
// The first call changes LibTorch for the whole process. Runners are cheap, and different ones may
// be used on different threads. A calibration must outlive the runner and its traces.
std::unique_ptr<Runner> MakeFakeRunner(DeviceType device, const Calibration* calibration = nullptr,
                                       GpuMemory memory = {});

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_FAKE_RUNNER_H_

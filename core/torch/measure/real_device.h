// The allocator and the clock of a real device, behind one interface for the CPU and for
// accelerators.

#ifndef MESHPLAN_CORE_TORCH_MEASURE_REAL_DEVICE_H_
#define MESHPLAN_CORE_TORCH_MEASURE_REAL_DEVICE_H_

#include <c10/core/Device.h>

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"

namespace meshplan {

// The allocator's account and the clock of a real device. Methods throw what LibTorch throws.
class RealDevice {
 public:
  // On the CPU it sees only what this thread allocates while it exists, and must be destroyed
  // there.
  static std::unique_ptr<RealDevice> Watch(c10::Device device);

  virtual ~RealDevice() = default;

  // As requested, so without the allocator's rounding.
  virtual int64_t live_bytes() const = 0;
  virtual int64_t peak_bytes() const = 0;
  virtual void ResetPeak() = 0;

  // Waits for the work that `body` starts.
  virtual double Seconds(absl::FunctionRef<void()> body) = 0;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_MEASURE_REAL_DEVICE_H_

// Finds the real device that a worker measures on.

#ifndef MESHPLAN_CORE_TORCH_MEASURE_HARDWARE_H_
#define MESHPLAN_CORE_TORCH_MEASURE_HARDWARE_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace meshplan {

// A real device of this machine.
struct Hardware {
  std::string device;  // As PyTorch writes it: "cpu" or "cuda:0".
  std::string name;    // As its maker does: "NVIDIA H100 80GB HBM3".
  int64_t memory_bytes = 0;
};

// `device` is as above, with or without an index. "auto" is the first accelerator if there is one,
// and otherwise the CPU.
absl::StatusOr<Hardware> FindHardware(std::string_view device);

// False once a failed kernel has left the device unusable for this process, as it does in CUDA.
bool IsUsable(const Hardware& hardware);

// That which this was built against, such as "2.13.0".
std::string_view LibTorchVersion();

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_MEASURE_HARDWARE_H_

#include "core/torch/measure/hardware.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <dlfcn.h>
#include <torch/headeronly/version.h>
#include <unistd.h>

#include <fstream>
#include <optional>

#include "absl/strings/ascii.h"
#include "core/base/status.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

Hardware Cpu() {
  Hardware cpu{"cpu", "CPU", int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE)};
  std::ifstream lines("/proc/cpuinfo");
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("model name")) continue;
    cpu.name = absl::StripAsciiWhitespace(line.substr(line.find(':') + 1));
    break;
  }
  return cpu;
}

// LibTorch tells a GPU's name only through CUDA's headers, so this asks the driver that it loaded.
std::optional<std::string> CudaName(int index) {
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver == nullptr) return std::nullopt;
  const auto get = reinterpret_cast<int (*)(int*, int)>(dlsym(driver, "cuDeviceGet"));
  const auto name_of = reinterpret_cast<int (*)(char*, int, int)>(dlsym(driver, "cuDeviceGetName"));
  int handle = 0;
  char name[256] = {};
  const bool found = get != nullptr && name_of != nullptr && get(&handle, index) == 0 &&
                     name_of(name, sizeof name - 1, handle) == 0;
  dlclose(driver);
  return found ? std::optional<std::string>(name) : std::nullopt;
}

Hardware Find(std::string_view wanted) {
  const std::optional<c10::DeviceType> type = at::accelerator::getAccelerator();
  const int count = type ? at::accelerator::deviceCount() : 0;
  if (wanted == "auto" && count == 0) return Cpu();
  c10::Device device = wanted == "auto" ? c10::Device(*type) : c10::Device(std::string(wanted));
  if (device.is_cpu()) return Cpu();
  if (!device.has_index()) device.set_index(0);
  const int available = device.type() == type ? count : 0;
  const std::string type_name = c10::DeviceTypeName(device.type(), /*lower_case=*/true);
  TORCH_CHECK(device.index() < available, "this LibTorch finds ", available,
              " devices of the type ", type_name);
  at::globalContext().lazyInitDevice(device.type());
  const std::optional<std::string> name =
      device.is_cuda() ? CudaName(device.index()) : std::nullopt;
  return {device.str(), name.value_or(type_name),
          static_cast<int64_t>(at::accelerator::getMemoryInfo(device.index()).second)};
}

}  // namespace

absl::StatusOr<Hardware> FindHardware(std::string_view device) {
  Hardware hardware;
  RETURN_IF_ERROR(Catch([&] { hardware = Find(device); }), "cannot use the device ", Quoted(device),
                  ": ");
  return hardware;
}

bool IsUsable(const Hardware& hardware) {
  const c10::Device device(hardware.device);
  return device.is_cpu() || Catch([&] { at::accelerator::synchronizeDevice(device.index()); }).ok();
}

std::string_view LibTorchVersion() { return TORCH_VERSION; }

}  // namespace meshplan

// An accelerator for tests, which a worker finds when this library is preloaded. It computes on the
// CPU, but has its own allocator, events and clock, as a GPU does.
//
// Each kernel takes a microsecond. TOY_PLANTED="aten::gelu 4096 2.5" gives that operator's kernel a
// workspace of 4096 bytes, and 2.5 milliseconds.

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstdlib>
#include <sstream>
#include <string>
#include <vector>

namespace {

constexpr c10::DeviceType kToy = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
constexpr size_t kCapacity = size_t{1} << 30;

c10::CachingAllocator::Stat requested;
double clock_milliseconds = 0;

class Allocator : public c10::DeviceAllocator {
 public:
  at::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK(requested.current + bytes <= kCapacity, "the toy is out of memory");
    auto* const block = new std::vector<char>(bytes);
    requested.increase(bytes);
    return {block->data(), block, Free, {kToy, 0}};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.requested_bytes[0] = requested;
    return stats;
  }
  void resetPeakStats(c10::DeviceIndex) override { requested.reset_peak(); }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override {
    return {kCapacity - requested.current, kCapacity};
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const at::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}

 private:
  static void Free(void* context) {
    const std::unique_ptr<std::vector<char>> block(static_cast<std::vector<char>*>(context));
    requested.decrease(block->size());
  }
} allocator;

// An event is the time at which it was recorded.
struct Guard : c10::impl::NoOpDeviceGuardImpl<kToy> {
  c10::Device getDevice() const override { return {kToy, 0}; }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, {kToy, 0});
  }
  void record(void** event, const c10::Stream&, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    TORCH_CHECK(flag == c10::EventFlag::BACKEND_DEFAULT, "this event keeps no time");
    *event = new double(clock_milliseconds);
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<double*>(event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return *static_cast<double*>(end) - *static_cast<double*>(start);
  }
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
} guard;

struct Hooks : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
} hooks;

at::Tensor Empty(at::IntArrayRef shape, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(shape, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor EmptyStrided(at::IntArrayRef shape, at::IntArrayRef strides,
                        std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                        std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(shape, strides, &allocator, kKeys,
                                           c10::dtype_or_default(dtype));
}

at::Tensor Copy(const at::Tensor& from, const at::Tensor& to) {
  const auto on_host = [](const at::Tensor& x) {
    return at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.scalar_type());
  };
  on_host(to).copy_(on_host(from));
  return to;
}

void RunKernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const char* const planted = std::getenv("TOY_PLANTED");
  std::string name;
  size_t bytes = 0;
  double milliseconds = 0;
  std::istringstream(planted != nullptr ? planted : "") >> name >> bytes >> milliseconds;
  const bool is_planted = op.schema().name() == name;
  const at::DataPtr workspace = allocator.allocate(is_planted ? bytes : 0);
  clock_milliseconds += is_planted ? milliseconds : 0.001;
  at::native::cpu_fallback(op, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", Empty);
  library.impl("empty_strided", EmptyStrided);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_copy_from_and_resize", Copy);
  library.impl(
      "_copy_from",
      +[](const at::Tensor& from, const at::Tensor& to, bool) { return Copy(from, to); });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  c10::register_privateuse1_backend("toy");
  c10::SetAllocator(kToy, &allocator);
  const c10::impl::DeviceGuardImplRegistrar registrar(kToy, &guard);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&RunKernel>());
}

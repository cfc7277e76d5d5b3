// A device whose tensors have no data. They report themselves as CPU or CUDA tensors, so PyTorch's
// composite operators, autocast and autograd do what they would do there; only the kernels at the
// bottom are replaced, by Meta kernels.
//
// While it exists, this thread's tensors on that device are fake. It must outlive them, and a
// thread has at most one.

#ifndef MESHPLAN_CORE_TORCH_FAKE_FAKE_DEVICE_H_
#define MESHPLAN_CORE_TORCH_FAKE_FAKE_DEVICE_H_

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <functional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/graph/tensor_type.h"
#include "core/memory/memory.h"

namespace c10 {
class OperatorHandle;
}

namespace meshplan {

class FakeDevice {
 public:
  using Stack = std::vector<c10::IValue>;

  // Called in place of each matmul, convolution and attention kernel. It must turn the arguments on
  // the stack into results, for which it may call `run`.
  using Interceptor = std::function<void(Stack& stack, absl::FunctionRef<void()> run)>;

  // What is known about the forward or backward of the node that is running, mostly from a real
  // device.
  struct Correction {
    TimeScale time_scale;
    // Its peak is reached once, with its first kernel: in backward, a recomputation may come first.
    const PassMeasurement* unreached = nullptr;
    bool names_kernels = false;  // The node is one of meshplan's own.
  };

  explicit FakeDevice(DeviceType type);
  FakeDevice(const FakeDevice&) = delete;
  FakeDevice& operator=(const FakeDevice&) = delete;
  ~FakeDevice();

  DeviceType type() const { return type_; }
  at::Device device() const;
  Memory& memory() { return memory_; }

  // Its storage is just large enough for its strides.
  at::Tensor Empty(const TensorType& type, Memory::Kind kind);

  // A tensor whose bytes the caller accounts for.
  at::Tensor Uncounted(const TensorType& type);

  // A tensor without history that views `storage` as `tensor` views its own.
  at::Tensor ViewLike(const at::Tensor& tensor, c10::Storage storage) const;

  static bool Holds(const at::Tensor& tensor);

  // Where kernels are recorded. Null drops them.
  Work* work() const { return work_; }
  void set_work(Work* work) { work_ = work; }

  // For a transfer that overlaps.
  int64_t NewTicket() { return ++tickets_; }

  // Counts a kernel that has run, before which this many bytes were live.
  void Record(Kernel kernel, int64_t earlier_bytes);

  // Returns the one before.
  Correction SwapCorrection(Correction next) { return std::exchange(correction_, next); }

  // How many kernels so far have drawn random numbers.
  int64_t random_kernels() const { return random_kernels_; }

  // Returns the one before.
  Interceptor set_interceptor(Interceptor next) {
    return std::exchange(interceptor_, std::move(next));
  }

  // It is called with each tensor that a kernel changes in place.
  void set_write_watcher(std::function<void(const at::Tensor&)> watcher) {
    write_watcher_ = std::move(watcher);
  }

 private:
  static void Install();
  static void Fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack);

  void RunKernel(const c10::OperatorHandle& op, const Stack& args, Stack& stack);
  void Adopt(const at::Tensor& tensor);
  at::Tensor View(c10::Storage storage, caffe2::TypeMeta dtype, at::IntArrayRef shape,
                  at::IntArrayRef strides, int64_t offset) const;

  const DeviceType type_;
  Memory memory_;
  Work* work_ = nullptr;
  Correction correction_;
  int64_t random_kernels_ = 0, tickets_ = 0;
  Interceptor interceptor_;
  std::function<void(const at::Tensor&)> write_watcher_;
  c10::impl::IncludeDispatchKeyGuard include_fake_{c10::DispatchKey::Fake};
  c10::WarningUtils::WarningHandlerGuard drop_warnings_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_FAKE_FAKE_DEVICE_H_

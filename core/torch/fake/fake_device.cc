#include "core/torch/fake/fake_device.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <memory>
#include <string>
#include <utility>

#include "absl/base/call_once.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_split.h"
#include "core/torch/kernels/cost.h"
#include "core/torch/kernels/meta.h"
#include "core/torch/kernels/workspace.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

using c10::DispatchKey;

thread_local FakeDevice* current_device = nullptr;

void DeleteBlock(void* block) { delete static_cast<Memory::Block*>(block); }

at::DataPtr Own(Memory::Block block) {
  return {nullptr, new Memory::Block(std::move(block)), DeleteBlock, at::kMeta};
}

// Null for a storage that this file did not allocate.
Memory::Block* BlockOf(const at::Tensor& tensor) {
  return tensor.storage().data_ptr().cast_context<Memory::Block>(DeleteBlock);
}

// A Python number reaches a kernel as a real tensor on the host, which autograd may save.
void CountWrappedNumber(const at::Tensor& tensor, Memory& memory) {
  using Counted = std::pair<at::DataPtr, Memory::Block>;
  static constexpr c10::DeleterFnPtr kDelete = [](void* p) { delete static_cast<Counted*>(p); };
  if (!tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
  at::DataPtr& data = tensor.storage().mutable_data_ptr();
  if (data.get_deleter() == kDelete) return;
  Memory::Block block = memory.Allocate(tensor.element_size());
  void* const address = data.get();
  data = {address, new Counted(std::move(data), std::move(block)), kDelete, at::kCPU};
}

class MetaAllocator : public c10::Allocator {
 public:
  at::DataPtr allocate(size_t bytes) override {
    if (current_device == nullptr) return {nullptr, at::kMeta};
    return Own(current_device->memory().Allocate(static_cast<int64_t>(bytes)));
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}
};

class BoxedMetaKernel : public c10::OperatorKernel {
 public:
  explicit BoxedMetaKernel(Returned (*run)(const KernelCall&)) : run_(run) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    const DeviceType device = current_device != nullptr ? current_device->type() : DeviceType::kCpu;
    const Returned results = run_(KernelCall(op, torch::jit::last(*stack, count), device));
    torch::jit::drop(*stack, count);
    stack->insert(stack->end(), results.begin(), results.end());
  }

 private:
  Returned (*run_)(const KernelCall&);
};

// Registrations last as long as their handles.
void KeepForever(c10::RegistrationHandleRAII handle) {
  static auto& handles = *new std::vector<c10::RegistrationHandleRAII>;
  handles.push_back(std::move(handle));
}

void Register(const MetaKernel& kernel, DispatchKey key) {
  const std::pair<std::string, std::string> name = absl::StrSplit(kernel.op, '.');
  KeepForever(c10::Dispatcher::singleton().registerImpl(
      {name.first, name.second}, key,
      c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<BoxedMetaKernel>(kernel.run)),
      std::nullopt, nullptr, "meshplan"));
}

// What a LibTorch without CUDA lacks for fake CUDA tensors.
void InstallCuda() {
  static const c10::impl::NoOpDeviceGuardImpl<at::kCUDA> guard;
  static const c10::impl::DeviceGuardImplRegistrar registrar(at::kCUDA, &guard);
  InstallCudaAttentionChoice();
  // An operator without a kernel for the device is decomposed. These are never called.
  for (const char* op : {"aten::_fused_rms_norm", "aten::mish_backward", "aten::silu_backward"}) {
    Register({op, nullptr}, DispatchKey::CUDA);
  }
}

// Views of this many pieces would exhaust the real memory, and no node can name them all.
void CheckPieces(const KernelCall& call) {
  constexpr int64_t kMaxPieces = 65536;
  const std::string& name = call.schema().name();
  const bool splits = name == "aten::split" || name == "aten::unsafe_split";
  if (!splits && name != "aten::unbind") return;
  const int64_t piece = splits ? std::max<int64_t>(call.Int("split_size"), 1) : 1;
  TORCH_CHECK(call.Tensor("self").size(call.Int("dim")) / piece <= kMaxPieces,
              "it returns more than ", kMaxPieces, " tensors");
}

void ForEachFake(c10::ArrayRef<c10::IValue> values,
                 absl::FunctionRef<void(c10::TensorImpl&)> visit) {
  ForEachTensor(values, [&](const at::Tensor& tensor) {
    if (FakeDevice::Holds(tensor)) visit(*tensor.unsafeGetTensorImpl());
  });
}

}  // namespace

FakeDevice::FakeDevice(DeviceType type) : type_(type), drop_warnings_(SilentHandler()) {
  static absl::once_flag once;
  absl::call_once(once, Install);
  CHECK(current_device == nullptr);
  current_device = this;
}

FakeDevice::~FakeDevice() { current_device = nullptr; }

void FakeDevice::Install() {
  c10::SetAllocator(at::kMeta, new MetaAllocator, /*priority=*/1);
  KeepForever(c10::Dispatcher::singleton().registerFallback(
      DispatchKey::Fake, c10::KernelFunction::makeFromBoxedFunction<&Fallback>(), "meshplan"));
  for (const auto& family :
       {AttentionKernels, ConvolutionKernels, IndexingKernels, LinearAlgebraKernels, LossKernels,
        NormalizationKernels, PointwiseKernels, RecurrentKernels, ReductionKernels,
        SpatialKernels}) {
    for (const MetaKernel& kernel : family()) Register(kernel, DispatchKey::Meta);
  }
  if (!c10::impl::hasDeviceGuardImpl(at::kCUDA)) InstallCuda();
}

at::Device FakeDevice::device() const {
  return type_ == DeviceType::kCuda ? at::Device(at::kCUDA, 0) : at::Device(at::kCPU);
}

at::Tensor FakeDevice::Empty(const TensorType& type, Memory::Kind kind) {
  const at::Tensor tensor = Uncounted(type);
  *BlockOf(tensor) = memory_.Allocate(static_cast<int64_t>(tensor.storage().nbytes()), kind);
  memory_.Settle();
  return tensor;
}

at::Tensor FakeDevice::Uncounted(const TensorType& type) {
  const at::IntArrayRef shape(type.shape.data(), type.shape.size());
  const at::DimVector strides = type.strides.empty()
                                    ? c10::contiguous_strides(shape)
                                    : at::DimVector(type.strides.begin(), type.strides.end());
  const caffe2::TypeMeta dtype = c10::scalarTypeToTypeMeta(ToTorch(type.dtype));
  const size_t bytes = at::detail::computeStorageNbytes(shape, strides, dtype.itemsize());
  return View(c10::Storage(c10::Storage::use_byte_size_t(), bytes, Own({}),
                           c10::GetAllocator(at::kMeta), /*resizable=*/true),
              dtype, shape, strides, 0);
}

at::Tensor FakeDevice::ViewLike(const at::Tensor& tensor, c10::Storage storage) const {
  return View(std::move(storage), tensor.dtype(), tensor.sizes(), tensor.strides(),
              tensor.storage_offset());
}

at::Tensor FakeDevice::View(c10::Storage storage, caffe2::TypeMeta dtype, at::IntArrayRef shape,
                            at::IntArrayRef strides, int64_t offset) const {
  const at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(DispatchKey::Meta), dtype);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, offset);
  tensor.unsafeGetTensorImpl()->set_fake_device(device());
  return tensor;
}

bool FakeDevice::Holds(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_fake(); }

void FakeDevice::Fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  FakeDevice& self = *current_device;
  // With the key excluded, fake tensors report the meta device.
  const c10::impl::ExcludeDispatchKeyGuard exclude_fake(DispatchKey::Fake);
  const c10::ArrayRef<c10::IValue> top = torch::jit::last(*stack, op.schema().arguments().size());
  // Autograd's copy of a saved tensor reports the meta device too, and backward may pass that on.
  bool is_fake = std::ranges::any_of(top, [&](const c10::IValue& arg) {
    return arg.isDevice() &&
           (arg.toDevice().type() == self.device().type() || arg.toDevice().is_meta());
  });
  ForEachTensor(top, [&](const at::Tensor& tensor) { is_fake |= Holds(tensor); });
  if (!is_fake) {  // LibTorch computes with small real tensors, such as wrapped numbers.
    op.redispatchBoxed(
        keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::Fake), stack);
    return;
  }

  const Stack args = torch::jit::pop(*stack, top.size());
  if (self.write_watcher_ && op.schema().is_mutable() && args[0].isTensor()) {
    self.write_watcher_(args[0].toTensor());
  }
  Stack results = args;
  const auto run = [&] { self.RunKernel(op, args, results); };
  if (self.interceptor_ && KindOf(KernelCall(op, args, self.type_)) != Kernel::kOther) {
    self.interceptor_(results, run);
  } else {
    run();
  }
  ForEachTensor(results, [&](const at::Tensor& result) { self.Adopt(result); });
  self.memory_.Settle();
  std::ranges::move(results, std::back_inserter(*stack));
}

void FakeDevice::RunKernel(const c10::OperatorHandle& op, const Stack& args, Stack& stack) {
  const KernelCall call(op, args, type_);
  TORCH_CHECK(!op.hasTag(at::Tag::data_dependent_output), kNeedsValues);
  CheckPieces(call);
  if (type_ == DeviceType::kCpu) {
    ForEachTensor(args, [&](const at::Tensor& arg) { CountWrappedNumber(arg, memory_); });
  }
  // A measurement, whose gradients are dense, has not seen it.
  const Memory::Block scratch = memory_.Allocate(ScratchBytes(call));
  const int64_t earlier_bytes = memory_.live_bytes();
  for (c10::IValue& arg : stack) {
    if (arg.isDevice()) arg = at::Device(at::kMeta);
  }
  try {
    ForEachFake(args, [](c10::TensorImpl& arg) { arg._change_backend_component_keys(at::kMeta); });
    const absl::Cleanup restore = [&] {
      ForEachFake(args, [&](c10::TensorImpl& arg) { arg.set_fake_device(device()); });
    };
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::Meta), &stack);
    if (correction_.time_scale.source != TimeScale::kMeasured) {
      memory_.Allocate(WorkspaceBytes(call, stack), &MemoryByKind::workspace_bytes);
    }
  } catch (const c10::NotImplementedError& error) {
    TORCH_CHECK(!op.hasTag(at::Tag::dynamic_output_shape), kNeedsValues);
    const std::string_view message = error.what_without_backtrace();
    const size_t end = message.find(": attempted to run this operator with Meta tensors");
    if (end == message.npos) throw;
    TORCH_CHECK(false, "the fake device has no kernel for ", message.substr(0, end));
  }

  random_kernels_ += DrawsRandomNumbers(call);
  if (const std::optional<Kernel> kernel = CostOf(call, stack)) Record(*kernel, earlier_bytes);
}

void FakeDevice::Record(Kernel kernel, int64_t earlier_bytes) {
  kernel.time_scale = correction_.time_scale;
  kernel.is_named = correction_.names_kernels || kernel.is_flex;
  if (work_ != nullptr) work_->kernels.push_back(kernel);
  const PassMeasurement* pass = std::exchange(correction_.unreached, nullptr);
  if (pass == nullptr || pass->workspace_bytes == 0) return;
  const int64_t made_bytes = memory_.live_bytes() - earlier_bytes;
  const Memory::Block rest = memory_.Allocate(std::max<int64_t>(pass->made_bytes - made_bytes, 0));
  const Memory::Block workspace =
      memory_.Allocate(pass->workspace_bytes, &MemoryByKind::workspace_bytes);
  memory_.Settle();
}

void FakeDevice::Adopt(const at::Tensor& tensor) {
  if (!tensor.is_meta()) return;
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested(),
              "only strided tensors are supported");
  const size_t bytes = tensor.storage().nbytes();
  // Meta kernels leave this to the real ones.
  TORCH_CHECK(at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                               tensor.storage_offset()) <= bytes,
              "a view reaches beyond its storage");
  // A meta storage grows without its allocator.
  if (Memory::Block* block = BlockOf(tensor);
      block != nullptr && *block && block->bytes() < bytes) {
    *block = memory_.Allocate(static_cast<int64_t>(bytes));
  }
  tensor.unsafeGetTensorImpl()->set_fake_device(device());
}

}  // namespace meshplan

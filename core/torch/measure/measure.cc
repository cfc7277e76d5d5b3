#include "core/torch/measure/measure.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/base/status.h"
#include "core/torch/measure/operands.h"
#include "core/torch/measure/real_device.h"
#include "core/torch/ops/autograd.h"
#include "core/torch/ops/interpreter.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

// A call runs until it has done either, and its times are the medians.
constexpr int kMaxRuns = 9;
constexpr double kEnoughSeconds = 0.1;

// The distinct storages of some tensors.
class StorageSet {
 public:
  void Add(const at::Tensor& tensor) {
    const c10::Storage& storage = tensor.storage();
    entries_.try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl(),
                         storage.nbytes());
  }
  bool Remove(const at::Tensor& tensor) {
    return entries_.erase(tensor.storage().unsafeGetStorageImpl()) > 0;
  }
  int64_t bytes() const {
    int64_t sum = 0;
    for (const auto& [address, entry] : entries_) sum += entry.second;
    return sum;
  }

 private:
  // A weak reference lets a storage's bytes be freed, but keeps its address from being reused.
  using Entry = std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, int64_t>;
  absl::flat_hash_map<const c10::StorageImpl*, Entry> entries_;
};

// Runs one call. Its methods throw what LibTorch throws.
class Bench {
 public:
  Bench(const Interpreter& interpreter, int64_t integer, at::Device device)
      : interpreter_(interpreter),
        device_(device),
        watch_(RealDevice::Watch(device)),
        operands_(MakeUpOperands(interpreter.graph(), integer, device)) {}

  Measurement Run() {
    RunOnce();  // Libraries choose their kernels, and allocate what they then keep for good.
    Measurement measurement;
    std::vector<double> forward, backward;
    for (double total = 0; forward.size() < kMaxRuns && total < kEnoughSeconds;) {
      measurement = RunOnce();
      total += forward.emplace_back(measurement.forward.seconds);
      total += backward.emplace_back(measurement.backward.seconds);
    }
    measurement.forward.seconds = Median(forward);
    measurement.backward.seconds = Median(backward);
    measurement.call = interpreter_.graph();
    return measurement;
  }

 private:
  static double Median(std::vector<double>& values) {
    std::ranges::sort(values);
    return values[(values.size() - 1) / 2];
  }

  Measurement RunOnce() {
    Measurement measurement;
    Tensors gradients;
    const Tensors outputs = Forward(Attach(gradients), measurement);
    Backward(outputs, gradients, measurement.backward);
    return measurement;
  }

  // The operands as results of earlier nodes, which take their gradients into `gradients`. A leaf
  // could not be written in place, and might copy its gradient.
  Tensors Attach(Tensors& gradients) const {
    const auto take = [&gradients](const Tensors& given) {
      gradients.push_back(given.front());
      return Tensors();
    };
    Tensors inputs;
    for (const Input& input : interpreter_.graph().inputs) {
      const at::Tensor& operand = operands_[input.value];
      inputs.push_back(input.requires_grad ? RecordFunction({}, {operand}, take).front()
                                           : operand.detach());
    }
    return inputs;
  }

  Tensors Forward(const Tensors& inputs, Measurement& measurement) {
    StorageSet saved;
    const SavedTensorHooks hooks([&](const at::Tensor& tensor) {
      if (tensor.device() == device_) saved.Add(tensor);
      return SavedTensorHooks::Keep(tensor);
    });
    absl::StatusOr<Tensors> outputs;
    const int64_t start = watch_->live_bytes();
    watch_->ResetPeak();
    PassMeasurement& pass = measurement.forward;
    pass.seconds = watch_->Seconds([&] { outputs = interpreter_.Run(inputs, {}); });
    TORCH_CHECK(outputs.ok(), outputs.status().message());
    pass.made_bytes = watch_->live_bytes() - start;
    pass.workspace_bytes = watch_->peak_bytes() - watch_->live_bytes();

    Tensors values = inputs;
    values.insert(values.end(), outputs->begin(), outputs->end());
    for (ValueId id = 0; id < values.size(); ++id) {
      if (saved.Remove(values[id])) measurement.saved.push_back(id);
    }
    measurement.internal_bytes = saved.bytes();
    return *std::move(outputs);
  }

  void Backward(const Tensors& outputs, const Tensors& gradients, PassMeasurement& pass) {
    Tensors roots, incoming;
    for (const at::Tensor& output : outputs) {
      if (!output.requires_grad()) continue;
      const TensorType type = TypeOf(output);
      const bool is_dense = output.is_non_overlapping_and_dense();
      roots.push_back(output);
      incoming.push_back(MakeUp(is_dense ? type : TensorType{type.dtype, type.shape}, 0, device_));
    }
    if (roots.empty()) return;

    absl::Status status;
    const int64_t start = watch_->live_bytes();
    watch_->ResetPeak();
    pass.seconds = watch_->Seconds([&] { status = RunBackward(roots, incoming, [](auto) {}); });
    TORCH_CHECK(status.ok(), "in backward: ", status.message());
    // Not by the live bytes, as backward also frees what forward saved.
    StorageSet made;
    for (const at::Tensor& gradient : gradients) made.Add(gradient);
    for (const at::Tensor& gradient : incoming) made.Remove(gradient);
    pass.made_bytes = made.bytes();
    pass.workspace_bytes = std::max<int64_t>(watch_->peak_bytes() - start - pass.made_bytes, 0);
  }

  const Interpreter& interpreter_;
  const at::Device device_;
  const std::unique_ptr<RealDevice> watch_;  // It outlives the tensors, to see them freed.
  const Tensors operands_;
};

}  // namespace

absl::StatusOr<Measurement> Measure(const Graph& call, const Hardware& hardware) {
  const at::Device device(hardware.device);
  ASSIGN_OR_RETURN(const Interpreter interpreter, Interpreter::Create(call, device));
  const c10::WarningUtils::WarningHandlerGuard drop_warnings(SilentHandler());
  Measurement measurement;
  const auto run = [&](int64_t integer) {
    return Catch([&] { measurement = Bench(interpreter, integer, device).Run(); });
  };
  // 0 is an index into any tensor, but no divisor.
  absl::Status status = run(0);
  if (status.ok() || run(1).ok()) return measurement;
  return status;
}

}  // namespace meshplan

#include "core/torch/replay/checkpoint.h"

#include <ATen/core/ivalue.h>
#include <c10/core/GradMode.h>

#include <memory>
#include <utility>

#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

// Ends a recomputation from inside LibTorch. It is no std::exception, so it passes for no error.
struct StopRecomputation {};

// One call of a region. The tensors that it stands in for share it, so it and its saved inputs go
// when the last of them does.
class Frame : public std::enable_shared_from_this<Frame> {
 public:
  Frame(RegionBody body, absl::Span<const at::Tensor> saved, FakeDevice& device)
      : body_(std::move(body)) {
    for (const at::Tensor& input : saved) {
      inputs_.emplace_back(
          [&device, unpack = SavedTensorHooks::Save(input), requires_grad = input.requires_grad()] {
            const at::Tensor data = unpack();
            return device.ViewLike(data, data.storage()).set_requires_grad(requires_grad);
          });
    }
  }

  Tensors Forward(absl::Span<const at::Tensor> inputs) {
    const SavedTensorHooks leave_slots([&](const at::Tensor&) {
      const auto slot = std::make_shared<at::Tensor>();
      slots_.push_back(slot);
      return [frame = shared_from_this(), slot] { return frame->Take(*slot); };
    });
    return body_(inputs, /*again=*/false);
  }

 private:
  at::Tensor Take(at::Tensor& slot) {
    if (!std::exchange(is_recomputed_, true)) Recompute();
    TORCH_CHECK(slot.defined(), "a checkpoint did not recompute a tensor that it had saved");
    return std::move(slot);
  }

  void Recompute() {
    Tensors inputs;
    for (const SavedTensorHooks::Unpack& unpack : inputs_) inputs.push_back(unpack());
    size_t next = 0;
    const SavedTensorHooks fill_slots([&](const at::Tensor& tensor) {
      at::Tensor data = tensor.tensor_data();
      if (const auto slot = slots_[next++].lock()) *slot = data;
      if (next == slots_.size()) throw StopRecomputation();
      return [data] { return data; };
    });
    const c10::AutoGradMode with_gradients(true);
    try {
      body_(inputs, /*again=*/true);
    } catch (const StopRecomputation&) {
      return;
    }
  }

  RegionBody body_;
  std::vector<SavedTensorHooks::Unpack> inputs_;
  // One for each tensor that forward would have saved. Recomputation fills those still wanted.
  std::vector<std::weak_ptr<at::Tensor>> slots_;
  bool is_recomputed_ = false;
};

}  // namespace

void KeptResults::Keep(FakeDevice::Stack& stack, absl::FunctionRef<void()> run) {
  run();
  auto& kept = results_.emplace_back();
  for (const c10::IValue& result : stack) {
    if (!result.isTensor() || !result.toTensor().defined() || !result.toTensor().is_meta()) {
      kept.emplace_back([result] { return result; });
      continue;
    }
    // Autograd is about to give the tensor itself a history, which would own the region.
    const at::Tensor& tensor = result.toTensor();
    kept.emplace_back(
        [&device = device_, unpack = save_(device_.ViewLike(tensor, tensor.storage()))] {
          const at::Tensor data = unpack();
          return device.ViewLike(data, data.storage());
        });
  }
}

void KeptResults::Restore(FakeDevice::Stack& stack) {
  stack.clear();
  for (const auto& result : results_.front()) stack.push_back(result());
  results_.pop_front();
}

Tensors RunCheckpointed(RegionBody body, absl::Span<const at::Tensor> inputs,
                        absl::Span<const at::Tensor> saved, FakeDevice& device) {
  return std::make_shared<Frame>(std::move(body), saved, device)->Forward(inputs);
}

}  // namespace meshplan

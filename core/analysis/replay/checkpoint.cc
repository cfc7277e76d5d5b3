#include "core/analysis/replay/checkpoint.h"

#include <ATen/core/ivalue.h>

#include <algorithm>
#include <deque>
#include <memory>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "core/analysis/autograd.h"

namespace meshplan {
namespace {

using Tensors = std::vector<at::Tensor>;

// Ends a recomputation from inside LibTorch. It is no std::exception, so it passes for no error.
struct StopRecomputation {};

// Whether a node changes this value in place. Normalizations' schemas do not say that they do.
bool IsWritten(const Interpreter& interpreter, ValueId value) {
  const Graph& graph = interpreter.graph();
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    if (graph.nodes[id].collective) continue;
    if (std::ranges::count(interpreter.op(id).WrittenOperands(), value) > 0) return true;
    for (const char* name : {"running_mean", "running_var"}) {
      const Argument* arg = graph.nodes[id].Find(name);
      if (arg != nullptr && *arg == Argument{Argument::Value{value}, name}) return true;
    }
  }
  return false;
}

// One call of a region. The tensors that it stands in for share it, so it and its saved inputs go
// when the last of them does.
class Frame : public std::enable_shared_from_this<Frame> {
 public:
  Frame(const Interpreter& interpreter, Interpreter::Hooks hooks, const Checkpoint& checkpoint,
        FakeDevice& device, Work& recompute)
      : interpreter_(interpreter),
        hooks_(std::move(hooks)),
        checkpoint_(checkpoint),
        device_(device),
        recompute_(recompute) {}

  absl::StatusOr<Tensors> Forward(absl::Span<const at::Tensor> inputs) {
    // State must advance only once, so the recomputation gets copies of it.
    for (size_t i = 0; i < inputs.size(); ++i) {
      const bool is_state = !inputs[i].requires_grad() &&
                            IsWritten(interpreter_, interpreter_.graph().inputs[i].value);
      inputs_.push_back(is_state ? inputs[i].clone() : inputs[i]);
    }
    const SavedTensorHooks leave_slots([&](const at::Tensor&) {
      const auto slot = std::make_shared<at::Tensor>();
      slots_.push_back(slot);
      return [frame = shared_from_this(), slot] { return frame->Take(*slot); };
    });
    return Run(inputs, [&](FakeDevice::Stack& stack, absl::FunctionRef<void()> run) {
      run();
      FakeDevice::Stack& kept = kept_.emplace_back(stack);
      for (c10::IValue& result : kept) {
        // Autograd is about to give the tensor itself a history, which would own this frame.
        if (result.isTensor() && result.toTensor().defined()) {
          result = result.toTensor().variable_data();
        }
      }
    });
  }

 private:
  absl::StatusOr<Tensors> Run(absl::Span<const at::Tensor> inputs,
                              const FakeDevice::Interceptor& in_kept_node) {
    Interpreter::Hooks hooks = hooks_;
    hooks.before = [&](NodeId id) {
      device_.set_interceptor(std::ranges::count(checkpoint_.keep, id) > 0 ? in_kept_node
                                                                           : nullptr);
    };
    const absl::Cleanup restore = [&] { device_.set_interceptor(nullptr); };
    return interpreter_.Run(inputs, hooks);
  }

  at::Tensor Take(at::Tensor& slot) {
    if (!std::exchange(is_recomputed_, true)) Recompute();
    TORCH_CHECK(slot.defined(), "a checkpoint did not recompute a tensor that it had saved");
    return std::move(slot);
  }

  void Recompute() {
    size_t next = 0;
    const SavedTensorHooks fill_slots([&](const at::Tensor& tensor) {
      const at::Tensor data = tensor.tensor_data();
      if (const auto slot = slots_[next++].lock()) *slot = data;
      if (next == slots_.size()) throw StopRecomputation();
      return [data] { return data; };
    });
    const absl::Cleanup restore = [&, work = device_.work()] { device_.set_work(work); };
    device_.set_work(&recompute_);
    try {
      const absl::Status status =
          Run(inputs_, [&](FakeDevice::Stack& stack, absl::FunctionRef<void()> /*run*/) {
            stack = std::move(kept_.front());
            kept_.pop_front();
          }).status();
      TORCH_CHECK(status.ok(), status.message());
    } catch (const StopRecomputation&) {
      return;
    }
  }

  const Interpreter& interpreter_;
  const Interpreter::Hooks hooks_;
  const Checkpoint& checkpoint_;
  FakeDevice& device_;
  Work& recompute_;

  Tensors inputs_;
  std::deque<FakeDevice::Stack> kept_;
  // One for each tensor that forward would have saved. Recomputation fills those still wanted.
  std::vector<std::weak_ptr<at::Tensor>> slots_;
  bool is_recomputed_ = false;
};

}  // namespace

absl::StatusOr<Tensors> RunCheckpointed(const Interpreter& interpreter,
                                        absl::Span<const at::Tensor> inputs,
                                        const Interpreter::Hooks& hooks,
                                        const Checkpoint& checkpoint, FakeDevice& device,
                                        Work& recompute) {
  return std::make_shared<Frame>(interpreter, hooks, checkpoint, device, recompute)
      ->Forward(inputs);
}

}  // namespace meshplan

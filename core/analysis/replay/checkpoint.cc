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

// By ValueId, whether a node changes it in place. Normalizations' schemas do not say that they do.
std::vector<bool> WrittenValues(const Interpreter& interpreter) {
  const Graph& graph = interpreter.graph();
  std::vector<bool> written(graph.value_names.size());
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    if (graph.nodes[id].collective) continue;
    for (ValueId value : interpreter.op(id).WrittenOperands()) written[value] = true;
    for (const Argument& arg : interpreter.op(id).args()) {
      const auto* value = std::get_if<Argument::Value>(&arg.data);
      if (value != nullptr && arg.name.starts_with("running_")) written[value->id] = true;
    }
  }
  return written;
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
    const std::vector<bool> written = WrittenValues(interpreter_);
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs_.push_back(written[interpreter_.graph().inputs[i].value] ? inputs[i].clone()
                                                                      : inputs[i]);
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
      at::Tensor data = tensor.tensor_data();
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

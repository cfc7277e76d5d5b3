#include "core/torch/fake/tracer.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "core/base/checked.h"
#include "core/base/status.h"
#include "core/torch/fake/collective.h"
#include "core/torch/fake/fake_device.h"
#include "core/torch/fake/simulator.h"
#include "core/torch/fake/storage_numbers.h"
#include "core/torch/ops/autograd.h"
#include "core/torch/ops/interpreter.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

void AddOnce(std::vector<StorageId>& storages, StorageId storage) {
  if (std::ranges::find(storages, storage) == storages.end()) storages.push_back(storage);
}

class Tracer {
 public:
  Tracer(const Graph& graph, DeviceType device, const Calibration* calibration)
      : graph_(graph), device_(device), simulator_(device_, calibration) {
    trace_.values.resize(graph.value_names.size());
    trace_.nodes.resize(graph.nodes.size());
  }

  absl::StatusOr<Trace> Run() && {
    ASSIGN_OR_RETURN(const Interpreter interpreter, Interpreter::Create(graph_, device_.device()));
    ASSIGN_OR_RETURN(const Tensors inputs, MakeInputs(interpreter));
    ASSIGN_OR_RETURN(const Tensors outputs, Forward(interpreter, inputs));
    RETURN_IF_ERROR(Backward(outputs));
    trace_.peak_bytes = device_.memory().settled_peak_bytes();
    trace_.unmeasured = simulator_.TakeUnmeasured();
    return std::move(trace_);
  }

 private:
  absl::StatusOr<Tensors> MakeInputs(const Interpreter& interpreter) {
    const std::vector<bool> is_written = interpreter.WrittenValues();
    Tensors inputs;
    for (const Input& input : graph_.inputs) {
      const absl::Status status = Catch([&] {
        inputs.push_back(device_.Empty(input.type, &MemoryByKind::input_bytes));
        if (input.requires_grad && input.kind == InputKind::kUser && is_written[input.value]) {
          // No leaf may be written, so this is the result of something before the graph.
          inputs.back() =
              RecordFunction({}, {inputs.back()}, [](const Tensors&) { return Tensors(); }).front();
        } else {
          inputs.back().set_requires_grad(input.requires_grad);
        }
        RecordValue(input.value, inputs.back());
      });
      if (!status.ok()) {
        return Invalid("input ", Quoted(graph_.value_names[input.value]), ": ", status.message());
      }
    }
    return inputs;
  }

  absl::StatusOr<Tensors> Forward(const Interpreter& interpreter,
                                  absl::Span<const at::Tensor> inputs) {
    NodeTrace* current = nullptr;
    int64_t random_kernels = 0;
    const SavedTensorHooks hooks([&](const at::Tensor& tensor) {
      if (FakeDevice::Holds(tensor)) AddOnce(current->saved, storages_.Of(tensor));
      return SavedTensorHooks::Keep(tensor);
    });
    const auto before = [&](NodeId id) {
      current = &trace_.nodes[id];
      device_.set_work(&current->forward);
      first_functions_.push_back(NextSequenceNumber());
      random_kernels = device_.random_kernels();
      device_.memory().StartWindow();
    };
    const auto after = [&](NodeId id, absl::Span<const at::Tensor> outputs) {
      for (size_t i = 0; i < outputs.size(); ++i) {
        TORCH_CHECK(FakeDevice::Holds(outputs[i]), "it returns a tensor on the host");
        RecordValue(graph_.nodes[id].outputs[i], outputs[i]);
      }
      if (graph_.nodes[id].collective) return;
      const Operator& op = interpreter.op(id);
      current->args = op.args();
      current->passing_bytes =
          device_.memory().window_peak_bytes() - device_.memory().window_live_bytes();
      current->is_pointwise = op.is_pointwise();
      current->is_random = device_.random_kernels() > random_kernels;
      for (ValueId value : op.WrittenOperands()) {
        AddOnce(current->written, trace_.values[value].storage);
      }
      current->measurement = simulator_.measurement();
      FinishSaved(id);
    };
    const auto start_collective = [&](const Collective& collective, const at::Tensor& input) {
      return StartCollective(collective, input, device_);
    };
    return interpreter.Run(inputs, {.before = before,
                                    .after = after,
                                    .call = std::bind_front(&Simulator::Call, &simulator_),
                                    .start_collective = start_collective,
                                    .shares_casts = true});
  }

  // Tells a node's own saved storages from those of values. A measurement overrules both.
  void FinishSaved(NodeId id) {
    NodeTrace& node = trace_.nodes[id];
    if (node.saved.empty() && node.measurement == nullptr) return;
    std::vector<StorageId> held;  // By the ValueId in the node's call.
    for (ValueId value : Node{.args = node.args}.Operands())
      held.push_back(trace_.values[value].storage);
    for (ValueId value : graph_.nodes[id].outputs) held.push_back(trace_.values[value].storage);
    if (node.measurement != nullptr) {
      node.saved.clear();
      for (ValueId value : node.measurement->saved) AddOnce(node.saved, held[value]);
      if (node.measurement->internal_bytes > 0) {
        node.saved.push_back(static_cast<StorageId>(trace_.storage_bytes.size()));
        trace_.storage_bytes.push_back(node.measurement->internal_bytes);
      }
    }
    for (StorageId storage : node.saved) {
      if (std::ranges::count(held, storage) == 0)
        node.internal_bytes += trace_.storage_bytes[storage];
    }
  }

  absl::Status Backward(absl::Span<const at::Tensor> outputs) {
    Tensors roots, gradients;
    device_.set_work(nullptr);
    RETURN_IF_ERROR(Catch([&] {
      for (const at::Tensor& output : outputs) {
        if (!output.requires_grad()) continue;
        roots.push_back(output);
        gradients.push_back(at::empty_like(output));
      }
    }));

    std::optional<NodeId> current;
    const auto finish_node = [&] {
      if (current) trace_.nodes[*current].backward_bytes = BackwardBytes(graph_.nodes[*current]);
    };
    absl::Status status = RunBackward(roots, gradients, [&](std::optional<uint64_t> function) {
      simulator_.BeforeFunction(function);
      std::optional<NodeId> next;
      if (function && *function >= first_functions_.front()) {
        next = std::ranges::upper_bound(first_functions_, *function) - first_functions_.begin() - 1;
      }
      device_.set_work(next ? &trace_.nodes[*next].backward : nullptr);
      if (!next || next == current) return;
      finish_node();
      current = next;
      device_.memory().StartWindow();
    });
    if (status.ok()) status = Catch(finish_node);
    if (status.ok() || !current) return status;
    return Invalid(Mention(graph_.nodes[*current]), ": in backward: ", status.message());
  }

  int64_t BackwardBytes(const Node& node) {
    int64_t bytes = device_.memory().window_peak_bytes();
    for (ValueId id : node.outputs) {
      const ValueTrace& output = trace_.values[id];
      if (output.requires_grad) bytes = CheckedSum(bytes, output.type.bytes());
    }
    return bytes;
  }

  void RecordValue(ValueId id, const at::Tensor& tensor) {
    trace_.values[id] = {TypeOf(tensor), tensor.requires_grad(), storages_.Of(tensor)};
  }

  const Graph& graph_;
  FakeDevice device_;
  Simulator simulator_;
  Trace trace_;
  std::vector<uint64_t> first_functions_;  // By NodeId: the sequence number when the node began.
  StorageNumbers storages_{trace_.storage_bytes};
};

}  // namespace

absl::StatusOr<Trace> TraceOnFakeDevice(const Graph& graph, DeviceType device,
                                        const Calibration* calibration) {
  return Tracer(graph, device, calibration).Run();
}

}  // namespace meshplan

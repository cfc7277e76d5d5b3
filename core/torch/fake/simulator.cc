#include "core/torch/fake/simulator.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>

#include "absl/cleanup/cleanup.h"
#include "core/graph/key.h"
#include "core/torch/fake/collective.h"
#include "core/torch/fake/custom_op.h"
#include "core/torch/fake/loops.h"
#include "core/torch/fake/masked_attention.h"
#include "core/torch/ops/autograd.h"
#include "core/torch/ops/interpreter.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

Graph CallOf(Node node, const Operator& op, absl::Span<const at::Tensor> values) {
  node.args = op.args();
  std::vector<Input> operands;
  for (ValueId id : node.Operands()) {
    operands.push_back({.type = TypeOf(values[id]), .requires_grad = values[id].requires_grad()});
  }
  return meshplan::CallOf(std::move(node), operands);
}

// On the CPU, `one_hot` would read its operand's values to check them.
at::Tensor OneHot(const at::Tensor& indices, int64_t classes) {
  at::DimVector shape(indices.sizes());
  shape.push_back(classes);
  return indices.new_zeros(shape).scatter_(-1, indices.unsqueeze(-1), 1);
}

// A smoothed mean over weighted classes selects the valid labels, whose number depends on values.
bool SelectsLabels(const Node& bound) {
  return std::holds_alternative<Argument::Value>(bound.Find("weight")->data) &&
         bound.Find("reduction")->data == Argument{int64_t{at::Reduction::Mean}}.data &&
         bound.Find("label_smoothing")->data != Argument{0.0}.data;
}

// A product's backward looks for zeros in its input. With some, it works in up to five more tensors
// like that input, and in masks and counts of 11 bytes an element.
Tensors Product(const at::Tensor& input, const at::Tensor& result) {
  if (!result.requires_grad()) return {result};
  return RecordFunction(
      {input}, {result.detach()},
      [saved = std::array{SavedTensorHooks::Save(input), SavedTensorHooks::Save(result)}](
          const Tensors&) mutable {
        const at::Tensor input = std::exchange(saved, {})[0]().detach();
        const at::Tensor work =
            input.new_empty({input.numel(), 5 * input.element_size() + 11}, at::kByte);
        return Tensors{input.clone()};
      });
}

Tensors Run(const Node& node, const Operator& op, absl::Span<const at::Tensor> values,
            const FakeDevice& device) {
  if (node.op == "aten.prod" || node.op == "aten.cumprod") {
    return Product(values[node.Operands().front()], op.Call(values, device.device()).front());
  }
  const int64_t classes = node.op == "aten.one_hot" ? std::get<int64_t>(op.args()[1].data) : 0;
  if (classes > 0) return {OneHot(values[node.Operands().front()], classes)};
  if (node.op != "aten.cross_entropy_loss") return op.Call(values, device.device());
  Node sum{.op = node.op, .args = op.args()};
  if (!SelectsLabels(sum)) return op.Call(values, device.device());
  sum.Find("reduction")->data = int64_t{at::Reduction::Sum};
  const at::Tensor total = Operator::Bind(sum)->Call(values, device.device()).front();
  return {total.div(total.new_empty({}))};
}

// Keeps this many more bytes until the backward of the node that returned `outputs`.
void SaveBytes(int64_t bytes, const Tensors& outputs, FakeDevice& device) {
  const auto output = std::ranges::find_if(outputs, &at::Tensor::requires_grad);
  if (bytes == 0 || output == outputs.end()) return;
  const at::Tensor tensor = device.Empty({DType::kBool, {bytes}}, &MemoryByKind::activation_bytes);
  BeforeBackwardOf(*output, [unpack = SavedTensorHooks::Save(tensor)]() mutable {
    std::exchange(unpack, nullptr)();
  });
}

}  // namespace

Tensors Simulator::Call(const Node& node, const Operator& op, absl::Span<const at::Tensor> values) {
  measurement_ = nullptr;
  // A recomputation calls nodes in the middle of another node's backward.
  const absl::Cleanup restore = [this, outer = device_.SwapCorrection({})] {
    device_.SwapCorrection(outer);
  };
  if (node.is_custom() || node.backward || node.body) {
    Tensors operands;
    for (ValueId id : node.Operands()) operands.push_back(values[id]);
    if (IsLoop(node)) {
      // The calls in its body are measured, and it is not.
      const absl::Cleanup forget = [this] { measurement_ = nullptr; };
      return RunLoop(node, operands, device_, std::bind_front(&Simulator::RunNested, this));
    }
    if (node.op == kRoutedExpertsOp) return RunNested(*node.body, operands);
    return node.backward ? WithBackward(node, operands) : RunCustomOp(node, operands, device_);
  }
  // Its kernels are the client's, so no worker could measure it.
  if (node.op == kMaskedAttentionOp) return RunMaskedAttention(node, op, values, device_.device());
  const auto [entry, source] = calibration_ == nullptr || node.outputs.empty()
                                   ? std::pair<const Calibration::Entry*, TimeScale::Source>()
                                   : LookUp(CallOf(node, op, values));
  FakeDevice::Correction forward{.names_kernels = node.op.starts_with("meshplan.")},
      backward = forward;
  if (entry == nullptr && !forward.names_kernels) return Run(node, op, values, device_);
  if (entry != nullptr) {
    forward.time_scale = {source, entry->forward_scale};
    backward.time_scale = {source, entry->backward_scale};
  }
  // Memory does not carry over to a similar node: a workspace can come and go with one size.
  if (source == TimeScale::kMeasured) {
    measurement_ = &entry->measurement;
    forward.unreached = &measurement_->forward;
    backward.unreached = &measurement_->backward;
  }

  const uint64_t begin = NextSequenceNumber();
  device_.SwapCorrection(forward);
  Tensors outputs = Run(node, op, values, device_);
  functions_.push_back({begin, NextSequenceNumber(), backward});
  if (measurement_ != nullptr) SaveBytes(entry->unseen_bytes, outputs, device_);
  return outputs;
}

Tensors Simulator::WithBackward(const Node& node, absl::Span<const at::Tensor> operands) {
  const auto results = operands.first(node.outputs.size());
  const auto sources = operands.subspan(results.size(), node.backward->outputs.size());
  if (!c10::GradMode::is_enabled() || std::ranges::none_of(sources, &at::Tensor::requires_grad)) {
    Tensors outputs;
    for (const at::Tensor& result : results) outputs.push_back(result.detach());
    return outputs;
  }
  std::vector<SavedTensorHooks::Unpack> saved;
  for (const at::Tensor& tensor : operands.subspan(results.size() + sources.size())) {
    saved.push_back(SavedTensorHooks::Save(tensor));
  }
  auto backward = [this, graph = node.backward, saved = std::move(saved)](Tensors inputs) mutable {
    for (const SavedTensorHooks::Unpack& unpack : std::exchange(saved, {})) {
      inputs.push_back(unpack().detach());
    }
    return RunNested(*graph, inputs);
  };
  return RecordFunction(sources, results, std::move(backward));
}

Tensors Simulator::RunNested(const Graph& graph, absl::Span<const at::Tensor> inputs) {
  const auto start_collective = [&](const Collective& collective, const at::Tensor& input) {
    return StartCollective(collective, input, device_);
  };
  return OrThrow(OrThrow(Interpreter::Create(graph, device_.device()))
                     .Run(inputs, {.call = std::bind_front(&Simulator::Call, this),
                                   .start_collective = start_collective}));
}

void Simulator::BeforeFunction(std::optional<uint64_t> function) {
  const auto found = function ? std::ranges::upper_bound(functions_, *function, {}, &Functions::end)
                              : functions_.end();
  if (found == functions_.end() || *function < found->begin) {
    running_.reset();
    device_.SwapCorrection({});
  } else if (std::exchange(running_, found->begin) != found->begin) {
    device_.SwapCorrection(found->correction);
  }
}

std::pair<const Calibration::Entry*, TimeScale::Source> Simulator::LookUp(Graph call) {
  if (const Calibration::Entry* entry = calibration_->Find(call))
    return {entry, TimeScale::kMeasured};
  const Calibration::Entry* similar = calibration_->FindSimilar(call);
  if (unmeasured_keys_.insert(Key().Add(call).bytes()).second) {
    unmeasured_.push_back(std::move(call));
  }
  return {similar, TimeScale::kScaled};
}

}  // namespace meshplan

#include "core/analysis/simulator.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "core/analysis/autograd.h"
#include "core/analysis/custom_op.h"
#include "core/analysis/torch_types.h"
#include "core/graph/key.h"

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
Tensors Run(const Node& node, const Operator& op, absl::Span<const at::Tensor> values,
            const FakeDevice& device) {
  const int64_t classes = node.op == "aten.one_hot" ? std::get<int64_t>(op.args()[1].data) : 0;
  if (classes <= 0) return op.Call(values, device.device());
  const at::Tensor& indices = values[node.Operands().front()];
  at::DimVector shape(indices.sizes());
  shape.push_back(classes);
  return {indices.new_zeros(shape).scatter_(-1, indices.unsqueeze(-1), 1)};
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
  if (node.is_custom()) {
    Tensors operands;
    for (ValueId id : node.Operands()) operands.push_back(values[id]);
    return RunCustomOp(*node.rule, operands, device_);
  }
  if (calibration_ == nullptr || node.outputs.empty()) return Run(node, op, values, device_);

  const auto [entry, source] = LookUp(CallOf(node, op, values));
  if (entry == nullptr) return Run(node, op, values, device_);
  if (source == Pace::kMeasured) measurement_ = &entry->measurement;
  // Memory does not carry over to a similar node: a workspace can come and go with one size.
  const auto* forward = measurement_ != nullptr ? &measurement_->forward : nullptr;
  const auto* backward = measurement_ != nullptr ? &measurement_->backward : nullptr;

  const uint64_t begin = NextSequenceNumber();
  device_.SwapCorrection({{source, entry->forward_scale}, forward});
  Tensors outputs = Run(node, op, values, device_);
  functions_.push_back({begin, NextSequenceNumber(), {{source, entry->backward_scale}, backward}});
  if (measurement_ != nullptr) SaveBytes(entry->unseen_bytes, outputs, device_);
  return outputs;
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

std::pair<const Calibration::Entry*, Pace::Source> Simulator::LookUp(Graph call) {
  if (const Calibration::Entry* entry = calibration_->Find(call)) return {entry, Pace::kMeasured};
  const Calibration::Entry* similar = calibration_->FindSimilar(call);
  if (unmeasured_keys_.insert(Key().Add(call).bytes()).second) {
    unmeasured_.push_back(std::move(call));
  }
  return {similar, Pace::kScaled};
}

}  // namespace meshplan

#include "core/torch/ops/interpreter.h"

#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "core/base/status.h"
#include "core/runner/last_node.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

// `torch.autocast` around one node.
class Autocast {
 public:
  Autocast(at::DeviceType device, DType dtype) : device_(device) {
    at::autocast::set_autocast_dtype(device, ToTorch(dtype));
    at::autocast::set_autocast_enabled(device, true);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() { at::autocast::set_autocast_enabled(device_, false); }

 private:
  at::DeviceType device_;
};

}  // namespace

absl::StatusOr<Interpreter> Interpreter::Create(const Graph& graph, at::Device device) {
  constexpr NodeId kNever = -1;
  Interpreter interpreter(graph, device);
  interpreter.steps_.resize(graph.nodes.size());
  std::vector<NodeId> last_use(graph.value_names.size(), kNever);
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    const Node& node = graph.nodes[id];
    for (ValueId value : node.Operands()) last_use[value] = id;
    for (ValueId value : node.outputs) last_use[value] = id;
    if (node.collective) continue;
    absl::StatusOr<Operator> op = Operator::Bind(node);
    if (!op.ok()) return Invalid(Mention(node), ": ", op.status().message());
    interpreter.steps_[id].op = *std::move(op);
  }
  for (ValueId value : graph.outputs) last_use[value] = kNever;
  for (ValueId value = 0; value < last_use.size(); ++value) {
    if (last_use[value] != kNever) interpreter.steps_[last_use[value]].dropped.push_back(value);
  }
  return interpreter;
}

std::vector<bool> Interpreter::WrittenValues() const {
  std::vector<bool> is_written(graph_->value_names.size());
  for (const Step& step : steps_) {
    if (!step.op) continue;
    for (ValueId value : step.op->WrittenOperands()) is_written[value] = true;
  }
  return is_written;
}

absl::StatusOr<Tensors> Interpreter::Run(absl::Span<const at::Tensor> inputs,
                                         const Hooks& hooks) const {
  const absl::Cleanup forget_casts = [] { at::autocast::clear_cache(); };
  Tensors values(graph_->value_names.size());
  for (size_t i = 0; i < inputs.size(); ++i) values[graph_->inputs[i].value] = inputs[i];
  Running running;
  for (NodeId id = 0; id < steps_.size(); ++id) {
    const absl::Status status = Catch([&] {
      RunNode(id, hooks, running, values);
      while (id + 1 == steps_.size() && !running.empty())
        WaitFor(running.begin()->first, hooks, running, values);
    });
    if (!status.ok()) return Invalid(Mention(graph_->nodes[id]), ": ", status.message());
    for (ValueId value : steps_[id].dropped) values[value].reset();
  }
  Tensors outputs;
  outputs.reserve(graph_->outputs.size());
  for (ValueId value : graph_->outputs) outputs.push_back(values[value]);
  return outputs;
}

void Interpreter::WaitFor(NodeId id, const Hooks& hooks, Running& running, Tensors& values) const {
  const at::Tensor& result = values[graph_->nodes[id].outputs.at(0)] =
      running.extract(id).mapped()();
  if (hooks.after) hooks.after(id, {&result, 1});
}

void Interpreter::RunNode(NodeId id, const Hooks& hooks, Running& running, Tensors& values) const {
  const Node& node = graph_->nodes[id];
  if (LastNode::kept != nullptr) LastNode::kept->Set(node);
  const c10::AutoGradMode grad_mode(!node.no_grad);
  std::optional<Autocast> autocast;
  if (node.autocast) autocast.emplace(device_.type(), *node.autocast);

  if (hooks.before) hooks.before(id);
  for (ValueId operand : running.empty() ? std::vector<ValueId>() : node.Operands()) {
    const auto makes = [&](const auto& each) {
      return graph_->nodes[each.first].outputs[0] == operand;
    };
    const auto found = std::ranges::find_if(running, makes);
    if (found != running.end()) WaitFor(found->first, hooks, running, values);
  }
  if (node.collective) {
    TORCH_CHECK(hooks.start_collective, "only a program may have collectives");
    running[id] = hooks.start_collective(*node.collective, values[node.Operands().at(0)]);
    if (!node.collective->overlaps) WaitFor(id, hooks, running, values);
    return;
  }
  Tensors outputs;
  if (hooks.call) {
    outputs = hooks.call(node, op(id), values);
  } else {
    TORCH_CHECK(!node.is_custom(), "only a simulation can follow a rule");
    outputs = op(id).Call(values, device_);
  }
  if (node.autocast && !hooks.shares_casts) at::autocast::clear_cache();
  TORCH_CHECK(outputs.size() == node.outputs.size(), "it returns ", outputs.size(),
              " tensors, but the node names ", node.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    TORCH_CHECK(outputs[i].defined(), "its output ", i, " is None");
    values[node.outputs[i]] = outputs[i];
  }
  if (hooks.after) hooks.after(id, outputs);
}

}  // namespace meshplan

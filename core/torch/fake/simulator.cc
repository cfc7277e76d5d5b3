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

// How a loop cuts its operands. No chunk is larger than the first.
struct Chunks {
  Chunks(const Node& node, absl::Span<const at::Tensor> operands)
      : with_rows(std::get<Argument::List>(node.args[0].data).size()),
        size(std::get<int64_t>(node.args[2].data)),
        count(size == 0 ? 1 : (operands.front().size(0) + size - 1) / size) {}

  at::Tensor Of(const at::Tensor& rows) const { return rows.slice(0, 0, size); }

  // What the body gets, without a history.
  Tensors First(absl::Span<const at::Tensor> operands) const {
    Tensors inputs;
    for (const at::Tensor& each : operands)
      inputs.push_back(inputs.size() < with_rows ? Of(each.detach()) : each.detach());
    return inputs;
  }

  size_t with_rows;  // Of the operands.
  int64_t size, count;
};

// The operands of a body that runs again in backward.
class SavedOperands {
 public:
  explicit SavedOperands(absl::Span<const at::Tensor> operands) {
    for (const at::Tensor& each : operands)
      saved_.emplace_back(SavedTensorHooks::Save(each), each.requires_grad());
  }

  Tensors TakeLeaves() {
    Tensors leaves;
    for (const auto& [unpack, is_trained] : std::exchange(saved_, {}))
      leaves.push_back(unpack().detach().set_requires_grad(is_trained));
    return leaves;
  }

 private:
  std::vector<std::pair<SavedTensorHooks::Unpack, bool>> saved_;
};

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
    if (node.op == kForChunksOp) return ForChunks(node, operands);
    if (node.op == kTiledOp) return Tiled(node, operands);
    if (node.op == kLaterRoundsOp) return LaterRounds(node, operands);
    if (node.op == kRoutedExpertsOp) return RunNested(*node.body, operands);
    return node.backward ? WithBackward(node, operands) : RunCustomOp(node, operands, device_);
  }
  // Its kernels are the client's, so no worker could measure it.
  if (node.op == kMaskedAttentionOp) return RunMaskedAttention(node, op, values, device_.device());
  if (calibration_ == nullptr || node.outputs.empty()) return Run(node, op, values, device_);

  const auto [entry, source] = LookUp(CallOf(node, op, values));
  if (entry == nullptr) return Run(node, op, values, device_);
  if (source == TimeScale::kMeasured) measurement_ = &entry->measurement;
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

void Simulator::Repeat(int64_t times, absl::FunctionRef<void()> run) {
  Work* const outer = device_.work();
  const absl::Cleanup restore = [&, interceptor = device_.set_interceptor(nullptr)] {
    device_.set_interceptor(interceptor);
    device_.set_work(outer);
  };
  Work work;
  device_.set_work(&work);
  run();
  measurement_ = nullptr;
  if (outer == nullptr || times == 0) return;
  for (const Kernel& kernel : work.kernels) outer->kernels.emplace_back(kernel).runs *= times;
  for (const Transfer& each : work.transfers)
    outer->transfers.insert(outer->transfers.end(), times, each);
}

Tensors Simulator::ForChunks(const Node& node, absl::Span<const at::Tensor> operands) {
  const Chunks chunks(node, operands);
  Repeat(chunks.count, [&] { RunNested(*node.body, chunks.First(operands)); });
  return {operands.front()};
}

Tensors Simulator::Tiled(const Node& node, absl::Span<const at::Tensor> operands) {
  const Chunks tiles(node, operands);
  if (tiles.size == 0) return RunNested(*node.body, operands);
  const auto for_each_tile = [this, tiles](absl::FunctionRef<void()> run) {
    Repeat(1, run);
    if (tiles.count > 1) Repeat(tiles.count - 1, run);
  };
  Tensors outputs;
  for_each_tile([&] {
    const Tensors results = RunNested(*node.body, tiles.First(operands));
    for (size_t i = outputs.size(); i < results.size(); ++i) {
      at::DimVector shape(results[i].sizes());
      shape.front() = operands.front().size(0);
      outputs.push_back(results[i].new_empty(shape));
    }
    for (size_t i = 0; i < results.size(); ++i) tiles.Of(outputs[i]).copy_(results[i]);
  });
  if (!c10::GradMode::is_enabled() || std::ranges::none_of(operands, &at::Tensor::requires_grad))
    return outputs;

  std::vector<size_t> floating;  // Of the outputs.
  Tensors recorded;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].is_floating_point()) recorded.push_back(outputs[floating.emplace_back(i)]);
  }
  auto backward = [=, this, body = node.body,
                   saved = SavedOperands(operands)](const Tensors& given) mutable {
    const Tensors leaves = saved.TakeLeaves();
    Tensors gradients(leaves.size());
    for (size_t i = 0; i < tiles.with_rows; ++i) {
      if (leaves[i].requires_grad()) gradients[i] = leaves[i].new_zeros(leaves[i].sizes());
    }
    for_each_tile([&] {
      const SavedTensorHooks saves_nothing_outside(SavedTensorHooks::Keep);
      Tensors inputs = leaves, roots, of_roots;
      for (size_t i = 0; i < tiles.with_rows; ++i)
        inputs[i] = tiles.Of(leaves[i].detach()).set_requires_grad(leaves[i].requires_grad());
      {
        const c10::AutoGradMode grad_mode(true);
        const Tensors results = RunNested(*body, inputs);
        for (size_t i = 0; i < floating.size(); ++i) {
          if (!given[i].defined() || !results[floating[i]].requires_grad()) continue;
          roots.push_back(results[floating[i]]);
          of_roots.push_back(tiles.Of(given[i]));
        }
      }
      const absl::Status status = RunBackward(roots, of_roots, [](std::optional<uint64_t>) {});
      TORCH_CHECK(status.ok(), status.message());
      for (size_t i = 0; i < tiles.with_rows; ++i) {
        if (inputs[i].grad().defined()) tiles.Of(gradients[i]).copy_(inputs[i].grad());
      }
    });
    for (size_t i = tiles.with_rows; i < leaves.size(); ++i) gradients[i] = leaves[i].grad();
    return gradients;
  };
  recorded = RecordFunction(operands, recorded, std::move(backward));
  for (size_t i = 0; i < floating.size(); ++i) outputs[floating[i]] = recorded[i];
  return outputs;
}

Tensors Simulator::LaterRounds(const Node& node, absl::Span<const at::Tensor> operands) {
  const int64_t room = std::get<int64_t>(node.args[2].data);
  const int64_t each = (room + kLaterRoundsPerRoom - 1) / kLaterRoundsPerRoom;
  // The sums of the rounds before, beside one more round.
  const auto run = [this, body = node.body, each](Tensors inputs, const at::Tensor& gradient) {
    const absl::Cleanup restore = [this, work = device_.work(),
                                   interceptor = device_.set_interceptor(nullptr)] {
      device_.set_interceptor(interceptor);
      device_.set_work(work);
    };
    device_.set_work(nullptr);
    const SavedTensorHooks saves_nothing_outside(SavedTensorHooks::Keep);
    Tensors sums;
    for (at::Tensor& input : inputs) {
      const bool is_trained = input.requires_grad() && gradient.defined();
      if (gradient.defined())
        sums.push_back(is_trained ? at::empty_like(input.detach()) : at::Tensor());
      input = input.detach().set_requires_grad(is_trained);
    }
    inputs.insert(inputs.begin(),
                  device_.Empty({DType::kInt64, {each}}, &MemoryByKind::activation_bytes));
    const Tensors result = RunNested(*body, inputs);
    if (!gradient.defined()) return Tensors{at::empty_like(result.front())};
    const absl::Status status = RunBackward(result, {gradient}, [](std::optional<uint64_t>) {});
    TORCH_CHECK(status.ok(), status.message());
    return sums;
  };
  const Tensors inputs(operands.begin() + 1, operands.end());
  const at::Tensor places = operands.front().new_empty({room});
  const at::Tensor sum = run(inputs, at::Tensor()).front();
  measurement_ = nullptr;
  if (!c10::GradMode::is_enabled() || std::ranges::none_of(inputs, &at::Tensor::requires_grad)) {
    return {places, sum};
  }
  auto backward = [run, saved = SavedOperands(inputs)](const Tensors& gradients) mutable {
    return run(saved.TakeLeaves(), gradients.front());
  };
  return {places, RecordFunction(inputs, {sum}, std::move(backward)).front()};
}

Tensors Simulator::RunNested(const Graph& graph, absl::Span<const at::Tensor> inputs) {
  const auto run_collective = [&](const Collective& collective, const at::Tensor& input) {
    return RunCollective(collective, input, device_);
  };
  return OrThrow(OrThrow(Interpreter::Create(graph, device_.device()))
                     .Run(inputs, {.call = std::bind_front(&Simulator::Call, this),
                                   .run_collective = run_collective}));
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

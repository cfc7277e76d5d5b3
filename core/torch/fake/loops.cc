#include "core/torch/fake/loops.h"

#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "core/torch/ops/autograd.h"

namespace meshplan {
namespace {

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

// Calls `run` once, and counts its work so many times. No region keeps its results.
void Repeat(FakeDevice& device, int64_t times, absl::FunctionRef<void()> run) {
  Work* const outer = device.work();
  const absl::Cleanup restore = [&, interceptor = device.set_interceptor(nullptr)] {
    device.set_interceptor(interceptor);
    device.set_work(outer);
  };
  Work work;
  device.set_work(&work);
  run();
  if (outer == nullptr || times == 0) return;
  for (Kernel& kernel : work.kernels) kernel.runs *= times;
  for (const Transfer& each : std::exchange(work.transfers, {}))
    work.transfers.insert(work.transfers.end(), times, each);
  outer->Append(work);
}

Tensors ForChunks(const Node& node, absl::Span<const at::Tensor> operands, FakeDevice& device,
                  const GraphRunner& run_graph) {
  const Chunks chunks(node, operands);
  Repeat(device, chunks.count, [&] { run_graph(*node.body, chunks.First(operands)); });
  return {operands.front()};
}

// The second tile runs too, since it adds to the gradients of the first.
Tensors Tiled(const Node& node, absl::Span<const at::Tensor> operands, FakeDevice& device,
              const GraphRunner& run_graph) {
  const Chunks tiles(node, operands);
  if (tiles.size == 0) return run_graph(*node.body, operands);
  const auto for_each_tile = [&device, tiles](absl::FunctionRef<void()> run) {
    Repeat(device, 1, run);
    if (tiles.count > 1) Repeat(device, tiles.count - 1, run);
  };
  Tensors outputs;
  for_each_tile([&] {
    const Tensors results = run_graph(*node.body, tiles.First(operands));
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
  auto backward = [=, body = node.body,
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
        const Tensors results = run_graph(*body, inputs);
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

// It takes the memory of rounds that are needed, and no time, as if none were.
Tensors LaterRounds(const Node& node, absl::Span<const at::Tensor> operands, FakeDevice& device,
                    const GraphRunner& run_graph) {
  const int64_t room = std::get<int64_t>(node.args[2].data);
  // The sums of the rounds before, beside one more round.
  const auto run = [&device, run_graph, body = node.body, room](Tensors inputs,
                                                                const at::Tensor& gradient) {
    Tensors sums;
    Repeat(device, 0, [&] {
      const SavedTensorHooks saves_nothing_outside(SavedTensorHooks::Keep);
      for (at::Tensor& input : inputs) {
        const bool is_trained = input.requires_grad() && gradient.defined();
        if (gradient.defined())
          sums.push_back(is_trained ? at::empty_like(input.detach()) : at::Tensor());
        input = input.detach().set_requires_grad(is_trained);
      }
      inputs.insert(inputs.begin(), device.Empty({DType::kInt64, {LaterRoundSize(room)}},
                                                 &MemoryByKind::activation_bytes));
      const Tensors result = run_graph(*body, inputs);
      if (!gradient.defined()) return sums.push_back(at::empty_like(result.front()));
      const absl::Status status = RunBackward(result, {gradient}, [](std::optional<uint64_t>) {});
      TORCH_CHECK(status.ok(), status.message());
    });
    return sums;
  };
  const Tensors inputs(operands.begin() + 1, operands.end());
  const at::Tensor places = operands.front().new_empty({room});
  const at::Tensor sum = run(inputs, at::Tensor()).front();
  if (!c10::GradMode::is_enabled() || std::ranges::none_of(inputs, &at::Tensor::requires_grad)) {
    return {places, sum};
  }
  auto backward = [run, &device, saved = SavedOperands(inputs)](const Tensors& gradients) mutable {
    Tensors sums = run(saved.TakeLeaves(), gradients.front());
    device.set_work(nullptr);  // Until the next function, since these are added to the first's.
    return sums;
  };
  return {places, RecordFunction(inputs, {sum}, std::move(backward)).front()};
}

}  // namespace

bool IsLoop(const Node& node) {
  return node.op == kForChunksOp || node.op == kTiledOp || node.op == kLaterRoundsOp;
}

Tensors RunLoop(const Node& node, absl::Span<const at::Tensor> operands, FakeDevice& device,
                const GraphRunner& run_graph) {
  const auto run = node.op == kForChunksOp ? ForChunks : node.op == kTiledOp ? Tiled : LaterRounds;
  return run(node, operands, device, run_graph);
}

}  // namespace meshplan

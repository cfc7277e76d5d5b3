#include "core/torch/fake/masked_attention.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "core/torch/ops/autograd.h"

namespace meshplan {

Tensors RunMaskedAttention(const Node& node, const Operator& op,
                           absl::Span<const at::Tensor> values, at::Device device) {
  Tensors outputs;
  {
    const at::AutoDispatchBelowAutograd as_kernel;
    outputs = op.Call(values, device);
  }
  // The backward kernel takes the result's gradient and the two results, and then the same.
  constexpr int kFirstOperand = 3;
  Node backward{
      .op = "meshplan.masked_attention_backward", .overload = node.overload, .args = op.args()};
  Tensors read = outputs;
  backward.MapOperands([&](ValueId id) {
    read.push_back(values[id]);
    return static_cast<ValueId>(read.size());
  });
  Tensors trained(read.begin() + 2, read.begin() + 5);
  std::vector<size_t> others;  // Where the backward kernel has the trained terms and tables.
  for (size_t i = 5; i < read.size(); ++i) {
    if (!read[i].requires_grad()) continue;
    trained.push_back(read[i]);
    others.push_back(i + 1);
  }
  if (!c10::GradMode::is_enabled() || std::ranges::none_of(trained, &at::Tensor::requires_grad)) {
    return outputs;
  }
  for (ValueId id = kFirstOperand; id-- > 0;) {
    backward.args.insert(backward.args.begin(), {Argument::Value{id}});
  }
  std::vector<SavedTensorHooks::Unpack> saved;
  for (const at::Tensor& tensor : read) saved.push_back(SavedTensorHooks::Save(tensor));
  const auto run = [kernel = OrThrow(Operator::Bind(backward)), saved = std::move(saved), others,
                    device](const Tensors& gradients) mutable {
    Tensors tensors = {gradients.front()};
    for (const SavedTensorHooks::Unpack& unpack : std::exchange(saved, {})) {
      tensors.push_back(unpack().detach());
    }
    const at::AutoDispatchBelowAutograd as_kernel;
    Tensors results = kernel.Call(tensors, device);
    for (size_t i : others) results.push_back(tensors[i].new_zeros(tensors[i].sizes()));
    return results;
  };
  if (node.overload == kScoredOverload) return RecordFunction(trained, outputs, run);
  outputs.front() = RecordFunction(trained, {outputs.front()}, run).front();
  return outputs;
}

}  // namespace meshplan

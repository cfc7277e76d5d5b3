#include "core/torch/replay/deferred.h"

#include <optional>
#include <utility>
#include <vector>

#include "core/torch/ops/autograd.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {

Tensors DeferredGradients::Linear(int segment, const Node& node,
                                  absl::Span<const at::Tensor> values,
                                  absl::FunctionRef<Tensors(absl::Span<const at::Tensor>)> call) {
  const std::vector<ValueId> operands = node.Operands();
  const at::Tensor& weight = values[operands[1]];
  SavedTensorHooks::Unpack input = SavedTensorHooks::Save(values[operands[0]].detach());
  Tensors detached(values.begin(), values.end());
  detached[operands[1]] = weight.detach();
  const Tensors outputs = call(detached);
  return RecordFunction(outputs, outputs,
                        [this, segment, weight, input = std::move(input)](Tensors given) mutable {
                          const at::Tensor saved = std::exchange(input, nullptr)();
                          products_.push_back({segment, weight, saved, given.front()});
                          return given;
                        });
}

void DeferredGradients::Compute() {
  for (; !products_.empty(); products_.pop_front()) {
    Product& product = products_.front();
    recorder_.StartWeights(product.segment);
    const Tensors start = RecordFunction(
        {product.weight}, {device_.Uncounted({TypeOf(product.weight).dtype, {0}})},
        [&](const Tensors&) {
          const at::Tensor input = std::move(product.input), gradient = std::move(product.gradient);
          return Tensors{gradient.flatten(0, -2).t().mm(input.flatten(0, -2).conj())};
        });
    const absl::Status status = RunBackward(start, start, [&](std::optional<uint64_t> function) {
      if (!function) recorder_.EndSpan();
    });
    TORCH_CHECK(status.ok(), status.message());
    for (int group : program_.segments[product.segment].groups) {
      if (program_.groups[group].storage.has_axes())
        recorder_.EndSpan({PassEvent::kSetAside, group});
    }
  }
  device_.set_work(nullptr);
}

}  // namespace meshplan

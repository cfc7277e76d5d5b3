// The weights' gradients that a backward leaves for a later pass. It must keep and compute just
// what the client's `_runtime/program/deferred.py` does.

#ifndef MESHPLAN_CORE_TORCH_REPLAY_DEFERRED_H_
#define MESHPLAN_CORE_TORCH_REPLAY_DEFERRED_H_

#include <ATen/core/Tensor.h>

#include <deque>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "core/program/program.h"
#include "core/torch/replay/recorder.h"

namespace meshplan {

// It refers to its arguments, and its methods throw.
class DeferredGradients {
 public:
  DeferredGradients(const Program& program, FakeDevice& device, Recorder& recorder)
      : program_(program), device_(device), recorder_(recorder) {}

  // Runs a linear layer of a segment through `call`, with `values` by ValueId. Its backward then
  // leaves the weight's gradient to `Compute`.
  Tensors Linear(int segment, const Node& node, absl::Span<const at::Tensor> values,
                 absl::FunctionRef<Tensors(absl::Span<const at::Tensor>)> call);

  bool empty() const { return products_.empty(); }
  void Compute();

 private:
  struct Product {
    int segment = 0;
    at::Tensor weight, input, gradient;  // The last is that of the output.
  };

  const Program& program_;
  FakeDevice& device_;
  Recorder& recorder_;
  std::deque<Product> products_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_REPLAY_DEFERRED_H_

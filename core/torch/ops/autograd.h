// What Python's `torch.autograd` offers, on LibTorch's internal interfaces.

#ifndef MESHPLAN_CORE_TORCH_OPS_AUTOGRAD_H_
#define MESHPLAN_CORE_TORCH_OPS_AUTOGRAD_H_

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {

// Autograd numbers the functions that a thread records. This is the number of the next one.
uint64_t NextSequenceNumber();

// Runs backward, and adds to the leaves' gradients. It allocates and frees as PyTorch's engine
// does, which itself refuses a CUDA device that is not there.
//
// `before` gets the sequence number of each function that is about to run; a leaf's has none.
absl::Status RunBackward(absl::Span<const at::Tensor> outputs,
                         absl::Span<const at::Tensor> gradients,
                         absl::FunctionRef<void(std::optional<uint64_t>)> before);

// Returns the data of `outputs` as the results of a custom autograd function of `inputs`.
// `backward` turns the outputs' gradients into the inputs'.
Tensors RecordFunction(absl::Span<const at::Tensor> inputs, absl::Span<const at::Tensor> outputs,
                       std::function<Tensors(Tensors)> backward);

// Calls `hook` when the gradient of `tensor` is complete, before it is used.
void BeforeBackwardOf(const at::Tensor& tensor, std::function<void()> hook);

// Calls `hook` when a gradient has been stored in `leaf`. It may take the gradient away.
void AfterAccumulating(const at::Tensor& leaf, std::function<void(at::Tensor& grad)> hook);

// While it exists, the tensors that this thread saves for backward go to `pack`, and backward gets
// them from the function that `pack` returned. That is destroyed when the tensor would be freed.
class SavedTensorHooks {
 public:
  using Unpack = std::function<at::Tensor()>;
  using Pack = std::function<Unpack(const at::Tensor&)>;

  explicit SavedTensorHooks(Pack pack);
  SavedTensorHooks(const SavedTensorHooks&) = delete;
  SavedTensorHooks& operator=(const SavedTensorHooks&) = delete;
  ~SavedTensorHooks();

  // How an operator would now save a tensor: through the current hooks, if there are any.
  static Pack Current();
  static Unpack Save(const at::Tensor& tensor) { return Current()(tensor); }

  // What autograd does without hooks: it keeps the data, and fails if that is then written.
  static Unpack Keep(const at::Tensor& tensor);

 private:
  Pack pack_;
  const Pack* outer_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_OPS_AUTOGRAD_H_

// `torch.utils.checkpoint` for the fake device. It must save, free and run again just what
// PyTorch's does.

#ifndef MESHPLAN_CORE_TORCH_REPLAY_CHECKPOINT_H_
#define MESHPLAN_CORE_TORCH_REPLAY_CHECKPOINT_H_

#include <ATen/core/Tensor.h>

#include <deque>
#include <functional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "core/torch/fake/fake_device.h"
#include "core/torch/ops/autograd.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {

// The results that a region keeps of its kernels. They are saved as its inputs are.
class KeptResults {
 public:
  explicit KeptResults(FakeDevice& device) : save_(SavedTensorHooks::Current()), device_(device) {}

  // For `FakeDevice::Interceptor`: in the region's first run, and in its second.
  void Keep(FakeDevice::Stack& stack, absl::FunctionRef<void()> run);
  void Restore(FakeDevice::Stack& stack);

 private:
  SavedTensorHooks::Pack save_;
  FakeDevice& device_;
  std::deque<std::vector<std::function<c10::IValue()>>> results_;
};

// From a region's inputs to its outputs. It is called a second time in backward, and what it then
// throws must pass.
using RegionBody = std::function<Tensors(absl::Span<const at::Tensor>, bool again)>;

// Runs `body` as `torch.utils.checkpoint(use_reentrant=False)` does. It gets `inputs`, and only
// `saved` is saved: the same tensors, or copies of those that it writes. When backward first needs
// anything else, it runs again on those, up to its last saved tensor.
Tensors RunCheckpointed(RegionBody body, absl::Span<const at::Tensor> inputs,
                        absl::Span<const at::Tensor> saved, FakeDevice& device);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_REPLAY_CHECKPOINT_H_

#include <ATen/ExpandUtils.h>
#include <ATen/core/Reduction.h>

#include "core/torch/kernels/meta.h"

namespace meshplan {
namespace {

at::Tensor Loss(const KernelCall& call, at::IntArrayRef terms) {
  const bool reduces = call.Int("reduction") != at::Reduction::None;
  return call.Tensor("self").new_empty(reduces ? at::IntArrayRef() : terms);
}

Returned ElementwiseLoss(const KernelCall& call) {
  return {Loss(call, at::infer_size(call.Tensor("self").sizes(), call.Tensor("target").sizes()))};
}

// It reduces into the storage of its terms.
Returned BinaryCrossEntropy(const KernelCall& call) {
  const at::Tensor terms = Contiguous(call.Tensor("self"));
  TORCH_CHECK(call.Tensor("target").numel() == terms.numel(), "input and target do not match");
  return {call.Int("reduction") == at::Reduction::None ? terms : terms.resize_({})};
}

Returned SpatialNllLoss(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self"), target = call.Tensor("target");
  TORCH_CHECK(input.dim() == 4 && target.sizes() == input.select(1, 0).sizes(), "input ",
              input.sizes(), " and target ", target.sizes(), " do not match");
  TORCH_CHECK(target.scalar_type() == at::kLong, "target must be int64");
  return {Loss(call, target.sizes()), input.new_empty({})};
}

// One term for each row of scores.
Returned MarginLoss(const KernelCall& call) {
  const at::Tensor scores = call.Tensor("self");
  TORCH_CHECK(scores.dim() == 1 || scores.dim() == 2, "the input must have 1 or 2 dimensions");
  return {Loss(call, scores.sizes().slice(0, scores.dim() - 1))};
}

// It also returns which classes are targets.
Returned MultilabelMarginLoss(const KernelCall& call) {
  return {MarginLoss(call)[0], Contiguous(call.Tensor("self"))};
}

}  // namespace

std::vector<MetaKernel> LossKernels() {
  return {
      {"aten::nll_loss2d_forward", SpatialNllLoss},
      {"aten::nll_loss2d_backward", ContiguousSelf},
      {"aten::mse_loss_backward", ContiguousSelf},
      {"aten::smooth_l1_loss_backward", ContiguousSelf},
      {"aten::huber_loss", ElementwiseLoss},
      {"aten::huber_loss_backward", ContiguousSelf},
      {"aten::binary_cross_entropy", BinaryCrossEntropy},
      {"aten::binary_cross_entropy_backward", ContiguousSelf},
      {"aten::multi_margin_loss", MarginLoss},
      {"aten::multi_margin_loss_backward", ContiguousSelf},
      {"aten::multilabel_margin_loss_forward", MultilabelMarginLoss},
      {"aten::multilabel_margin_loss_backward", ContiguousSelf},
  };
}

}  // namespace meshplan

// The Meta kernels that PyTorch has only in Python. Each checks its arguments, and returns tensors
// without data that have the shapes, strides and dtypes of the device's real kernel.

#ifndef MESHPLAN_CORE_TORCH_KERNELS_META_H_
#define MESHPLAN_CORE_TORCH_KERNELS_META_H_

#include <ATen/ops/empty.h>

#include <string>
#include <vector>

#include "core/torch/kernels/call.h"

namespace meshplan {

using Returned = std::vector<c10::IValue>;

struct MetaKernel {
  std::string op;  // "aten::var.correction"
  Returned (*run)(const KernelCall&);
};

inline at::Tensor EmptyInFormat(at::IntArrayRef shape, const at::Tensor& like,
                                at::MemoryFormat format) {
  return at::empty(shape, like.options(), format);
}

// With its channels last if they come last in `like`, and else contiguous.
inline at::Tensor InSuggestedFormat(const at::Tensor& like) {
  return EmptyInFormat(like.sizes(), like, like.suggest_memory_format());
}

inline at::Tensor Contiguous(const at::Tensor& like) { return like.new_empty(like.sizes()); }

// The kernel of any operator whose one result is contiguous, and has the type of `self`.
inline Returned ContiguousSelf(const KernelCall& call) { return {Contiguous(call.Tensor("self"))}; }

std::vector<MetaKernel> AttentionKernels();
std::vector<MetaKernel> ConvolutionKernels();
std::vector<MetaKernel> IndexingKernels();
std::vector<MetaKernel> LinearAlgebraKernels();
std::vector<MetaKernel> LossKernels();
std::vector<MetaKernel> NormalizationKernels();
std::vector<MetaKernel> PointwiseKernels();
std::vector<MetaKernel> RecurrentKernels();
std::vector<MetaKernel> ReductionKernels();
std::vector<MetaKernel> SpatialKernels();

// Makes `scaled_dot_product_attention` choose among CUDA's kernels as it does on Ampere or later.
void InstallCudaAttentionChoice();

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_KERNELS_META_H_

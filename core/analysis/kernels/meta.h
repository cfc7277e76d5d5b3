#ifndef MESHPLAN_CORE_ANALYSIS_KERNELS_META_H_
#define MESHPLAN_CORE_ANALYSIS_KERNELS_META_H_

#include <string>
#include <vector>

#include "core/analysis/kernels/call.h"

// The Meta kernels that PyTorch has only in Python. Each checks its arguments, and returns tensors
// without data that have the shapes, strides and dtypes of the device's real kernel.
namespace meshplan {

using Returned = std::vector<c10::IValue>;

struct MetaKernel {
  std::string op;  // "aten::var.correction"
  Returned (*run)(const KernelCall&);
};

std::vector<MetaKernel> AttentionKernels();
std::vector<MetaKernel> ConvolutionKernels();
std::vector<MetaKernel> IndexingKernels();
std::vector<MetaKernel> NormalizationKernels();
std::vector<MetaKernel> PointwiseKernels();
std::vector<MetaKernel> ReductionKernels();

// Makes `scaled_dot_product_attention` choose among CUDA's kernels as it does on Ampere or later.
void InstallCudaAttentionChoice();

}  // namespace meshplan

#endif  // MESHPLAN_CORE_ANALYSIS_KERNELS_META_H_

// Pools, paddings and other operators that rearrange an image.

#include <ATen/native/Pool.h>

#include "core/base/checked.h"
#include "core/torch/kernels/meta.h"

namespace meshplan {
namespace {

// The channels of `self`, and its batch if it has one.
at::DimVector Leading(const KernelCall& call, int64_t spatial_dims) {
  const at::Tensor input = call.Tensor("self");
  const int64_t count = input.dim() - spatial_dims;
  TORCH_CHECK(count == 1 || count == 2, "the input must have ", spatial_dims + 1, " or ",
              spatial_dims + 2, " dimensions");
  return at::DimVector(input.sizes().slice(0, count));
}

template <int kDims>
Returned ToOutputSize(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  at::DimVector shape = Leading(call, kDims);
  shape.append(call.PerDimension("output_size", kDims, 0));
  return {EmptyInFormat(shape, input,
                        kDims == 2 ? input.suggest_memory_format() : at::MemoryFormat::Contiguous)};
}

// How many windows fit along each of the last dimensions of `self`.
at::DimVector Windows(const KernelCall& call, int64_t dims) {
  const at::DimVector kernel = call.PerDimension("kernel_size", dims, 1);
  const at::DimVector stride =
      call.Ints("stride").empty() ? kernel : call.PerDimension("stride", dims, 1);
  const at::DimVector padding = call.PerDimension("padding", dims, 0);
  const at::DimVector dilation = call.PerDimension("dilation", dims, 1);
  const bool rounds_up = call.Has("ceil_mode") && call.Bool("ceil_mode");
  at::DimVector counts;
  for (int64_t i = 0; i < dims; ++i) {
    counts.push_back(at::native::pooling_output_shape_pad_lr(call.Tensor("self").size(i - dims),
                                                             kernel[i], padding[i], padding[i],
                                                             stride[i], dilation[i], rounds_up));
    TORCH_CHECK(counts.back() > 0, "the input is too small for the kernel");
  }
  return counts;
}

Returned MaxPool3d(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  at::DimVector shape = Leading(call, 3);
  shape.append(Windows(call, 3));
  const at::MemoryFormat format =
      shape.size() == 5 ? input.suggest_memory_format() : at::MemoryFormat::Contiguous;
  return {EmptyInFormat(shape, input, format),
          at::empty(shape, input.options().dtype(at::kLong), format)};
}

int64_t WindowSize(const KernelCall& call) {
  const at::DimVector kernel = call.PerDimension("kernel_size", 2, 1);
  return CheckedProduct(kernel[0], kernel[1]);
}

Returned Unfold(const KernelCall& call) {
  at::DimVector shape = Leading(call, 2);
  const at::DimVector windows = Windows(call, 2);
  shape.back() = CheckedProduct(shape.back(), WindowSize(call));
  shape.push_back(CheckedProduct(windows[0], windows[1]));
  return {call.Tensor("self").new_empty(shape)};
}

Returned Fold(const KernelCall& call) {
  at::DimVector shape = Leading(call, 1);
  TORCH_CHECK(shape.back() % WindowSize(call) == 0, "the columns do not divide into windows");
  shape.back() /= WindowSize(call);
  shape.append(call.PerDimension("output_size", 2, 1));
  return {Contiguous(call.Tensor("self")).resize_(shape)};  // Its storage does not shrink.
}

Returned ReflectionPad(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  const at::DimVector padding = call.Ints("padding");
  TORCH_CHECK(padding.size() == 4, "it needs 4 paddings");
  at::DimVector shape = Leading(call, 2);
  for (const int64_t dim : {-2, -1}) {
    const int64_t size = input.size(dim), before = padding[-2 * dim - 2],
                  after = padding[-2 * dim - 1];
    TORCH_CHECK(std::max(before, after) < size, "the padding must be smaller than the input");
    shape.push_back(CheckedSum(size, before, after));
  }
  return {EmptyInFormat(
      shape, input, call.on_cuda() ? at::MemoryFormat::Contiguous : input.suggest_memory_format())};
}

Returned GridSample(const KernelCall& call) {
  const at::Tensor input = call.Tensor("input"), grid = call.Tensor("grid");
  TORCH_CHECK(input.dim() > 2 && grid.dim() == input.dim() && grid.size(0) == input.size(0) &&
                  grid.size(-1) == input.dim() - 2,
              "input ", input.sizes(), " and grid ", grid.sizes(), " do not match");
  at::DimVector shape = {input.size(0), input.size(1)};
  shape.append(grid.sizes().begin() + 1, grid.sizes().end() - 1);
  return {input.new_empty(shape)};
}

Returned GridSampleBackward(const KernelCall& call) {
  return {call.Wants(0) ? Contiguous(call.Tensor("input")) : at::Tensor(),
          Contiguous(call.Tensor("grid"))};
}

Returned LikeImage(const KernelCall& call) { return {InSuggestedFormat(call.Tensor("self"))}; }

}  // namespace

std::vector<MetaKernel> SpatialKernels() {
  return {
      {"aten::_adaptive_avg_pool2d", ToOutputSize<2>},
      {"aten::_adaptive_avg_pool2d_backward", LikeImage},
      {"aten::_adaptive_avg_pool3d", ToOutputSize<3>},
      {"aten::_adaptive_avg_pool3d_backward", ContiguousSelf},
      {"aten::max_pool3d_with_indices", MaxPool3d},
      {"aten::max_pool3d_with_indices_backward", LikeImage},
      {"aten::fractional_max_pool3d_backward", ContiguousSelf},
      {"aten::max_unpool2d", ToOutputSize<2>},
      {"aten::max_unpool3d", ToOutputSize<3>},
      {"aten::im2col", Unfold},
      {"aten::col2im", Fold},
      {"aten::reflection_pad2d", ReflectionPad},
      {"aten::reflection_pad2d_backward", LikeImage},
      {"aten::replication_pad2d_backward", LikeImage},
      {"aten::replication_pad3d_backward", LikeImage},
      {"aten::channel_shuffle", LikeImage},
      {"aten::grid_sampler_2d", GridSample},
      {"aten::grid_sampler_2d_backward", GridSampleBackward},
      {"aten::grid_sampler_3d", GridSample},
      {"aten::grid_sampler_3d_backward", GridSampleBackward},
  };
}

}  // namespace meshplan

#include <ATen/ops/empty.h>

#include "core/analysis/checked.h"
#include "core/analysis/kernels/meta.h"

namespace meshplan {
namespace {

at::Tensor EmptyInFormat(at::IntArrayRef shape, const at::Tensor& like, at::MemoryFormat format) {
  return at::empty(shape, like.options(), format);
}

// Channels come last if they do in the input or in the weight.
at::MemoryFormat ConvolutionFormat(const KernelCall& call) {
  const at::MemoryFormat format = call.Tensor("input").suggest_memory_format();
  return format != at::MemoryFormat::Contiguous ? format
                                                : call.Tensor("weight").suggest_memory_format();
}

// One entry for each spatial dimension, from a list that may have one for all.
at::DimVector PerDimension(const KernelCall& call, std::string_view name, int64_t least) {
  const size_t dims = call.Tensor("weight").dim() - 2;
  at::DimVector values = call.Ints(name);
  if (values.size() == 1) values = at::DimVector(dims, values[0]);
  TORCH_CHECK(values.size() == dims, name, " must have 1 or ", dims, " entries");
  for (int64_t value : values) TORCH_CHECK(value >= least, name, " must be at least ", least);
  return values;
}

at::DimVector ConvolutionShape(const KernelCall& call) {
  const at::Tensor input = call.Tensor("input"), weight = call.Tensor("weight");
  const int64_t groups = call.Int("groups");
  const bool transposed = call.Bool("transposed");
  TORCH_CHECK(
      weight.dim() >= 3 && input.dim() == weight.dim() && weight.numel() > 0 && groups > 0 &&
          weight.size(0) % groups == 0 &&
          input.size(1) == (transposed ? weight.size(0) : CheckedProduct(weight.size(1), groups)),
      "input ", input.sizes(), " and weight ", weight.sizes(), " do not match in ", groups,
      " groups");
  TORCH_CHECK(input.dtype() == weight.dtype(), "input and weight must have one dtype");

  const at::DimVector stride = PerDimension(call, "stride", 1);
  const at::DimVector padding = PerDimension(call, "padding", 0);
  const at::DimVector dilation = PerDimension(call, "dilation", 1);
  const at::DimVector output_padding = PerDimension(call, "output_padding", 0);
  at::DimVector shape = {input.size(0), transposed ? weight.size(1) * groups : weight.size(0)};
  for (size_t i = 0; i < stride.size(); ++i) {
    const int64_t size = input.size(i + 2);
    // How much larger the dense side is than the span between the first and the last window.
    const int64_t margin = CheckedSum(CheckedProduct(dilation[i], weight.size(i + 2) - 1), 1,
                                      CheckedProduct(padding[i], -2));
    if (transposed) {
      shape.push_back(CheckedSum(CheckedProduct(size - 1, stride[i]), margin, output_padding[i]));
    } else {
      shape.push_back(size < margin ? 0 : CheckedSum(size, -margin) / stride[i] + 1);
    }
    TORCH_CHECK(shape.back() > 0, "input ", input.sizes(), " is too small for the kernel");
  }
  return shape;
}

Returned Convolution(const KernelCall& call) {
  const at::DimVector shape = ConvolutionShape(call);
  const at::Tensor bias = call.Tensor("bias");
  TORCH_CHECK(!bias.defined() || bias.sizes().equals({shape[1]}), "bias must have the shape [",
              shape[1], "]");
  return {EmptyInFormat(shape, call.Tensor("input"), ConvolutionFormat(call))};
}

Returned ConvolutionBackward(const KernelCall& call) {
  const at::Tensor input = call.Tensor("input"), weight = call.Tensor("weight");
  const at::DimVector shape = ConvolutionShape(call);
  TORCH_CHECK(call.Tensor("grad_output").sizes().equals(shape), "grad_output has another shape");
  const at::MemoryFormat format = ConvolutionFormat(call);
  return {call.Wants(0) ? EmptyInFormat(input.sizes(), input, format) : at::Tensor(),
          call.Wants(1) ? EmptyInFormat(weight.sizes(), weight, format) : at::Tensor(),
          call.Wants(2) ? weight.new_empty({shape[1]}) : at::Tensor()};
}

Returned AdaptivePool(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  const at::DimVector size = call.Ints("output_size");
  TORCH_CHECK(size.size() == 2 && (input.dim() == 3 || input.dim() == 4),
              "it needs an input of 3 or 4 dimensions, and 2 output sizes");
  at::DimVector shape(input.sizes().slice(0, input.dim() - 2));
  shape.append(size.begin(), size.end());
  return {EmptyInFormat(shape, input, input.suggest_memory_format())};
}

Returned ReflectionPad(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  const at::DimVector padding = call.Ints("padding");
  TORCH_CHECK(padding.size() == 4 && (input.dim() == 3 || input.dim() == 4),
              "it needs an input of 3 or 4 dimensions, and 4 paddings");
  at::DimVector shape(input.sizes());
  for (size_t i = 0; i < padding.size(); ++i) {
    const size_t dim = shape.size() - 1 - i / 2;
    TORCH_CHECK(padding[i] < input.size(dim), "the padding must be smaller than the input");
    shape[dim] = CheckedSum(shape[dim], padding[i]);
  }
  return {EmptyInFormat(
      shape, input, call.on_cuda() ? at::MemoryFormat::Contiguous : input.suggest_memory_format())};
}

Returned LikeSelf(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  return {EmptyInFormat(input.sizes(), input, input.suggest_memory_format())};
}

}  // namespace

std::vector<MetaKernel> ConvolutionKernels() {
  return {
      {"aten::convolution", Convolution},
      {"aten::convolution_backward", ConvolutionBackward},
      {"aten::_adaptive_avg_pool2d", AdaptivePool},
      {"aten::_adaptive_avg_pool2d_backward", LikeSelf},
      {"aten::reflection_pad2d", ReflectionPad},
      {"aten::reflection_pad2d_backward", LikeSelf},
      {"aten::replication_pad2d_backward", LikeSelf},
  };
}

}  // namespace meshplan

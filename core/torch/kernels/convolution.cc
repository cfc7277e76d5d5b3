#include "core/base/checked.h"
#include "core/torch/kernels/meta.h"

namespace meshplan {
namespace {

// Channels come last if they do in the input or in the weight.
at::MemoryFormat ConvolutionFormat(const KernelCall& call) {
  const at::MemoryFormat format = call.Tensor("input").suggest_memory_format();
  return format != at::MemoryFormat::Contiguous ? format
                                                : call.Tensor("weight").suggest_memory_format();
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

  const size_t dims = weight.dim() - 2;
  const at::DimVector stride = call.PerDimension("stride", dims, 1);
  const at::DimVector padding = call.PerDimension("padding", dims, 0);
  const at::DimVector dilation = call.PerDimension("dilation", dims, 1);
  const at::DimVector output_padding = call.PerDimension("output_padding", dims, 0);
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

}  // namespace

std::vector<MetaKernel> ConvolutionKernels() {
  return {
      {"aten::convolution", Convolution},
      {"aten::convolution_backward", ConvolutionBackward},
  };
}

}  // namespace meshplan

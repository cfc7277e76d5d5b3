#include <ATen/ExpandUtils.h>

#include "core/torch/kernels/meta.h"

namespace meshplan {
namespace {

Returned Dot(const KernelCall& call, std::string_view second) {
  const at::Tensor a = call.Tensor("self"), b = call.Tensor(second);
  TORCH_CHECK(a.dim() == 1 && a.sizes() == b.sizes() && a.dtype() == b.dtype(),
              "it needs two vectors of one size and dtype");
  return {a.new_empty({})};
}

// An operand of three dimensions has a matrix for each group; `offs` cuts up one of two.
Returned GroupedMatmul(const KernelCall& call) {
  const at::Tensor a = call.Tensor("self"), b = call.Tensor("mat2"), offsets = call.Tensor("offs");
  const auto is_operand = [](const at::Tensor& x) { return x.dim() == 2 || x.dim() == 3; };
  TORCH_CHECK(is_operand(a) && is_operand(b) && a.size(-1) == b.size(-2) && a.dtype() == b.dtype(),
              "the operands ", a.sizes(), " and ", b.sizes(), " do not match");
  TORCH_CHECK(offsets.defined() == (a.dim() == 2 || b.dim() == 2),
              "offs is needed exactly if an operand has 2 dimensions");
  const int64_t groups = offsets.defined() ? offsets.numel() : a.size(0);
  TORCH_CHECK((a.dim() == 2 || a.size(0) == groups) && (b.dim() == 2 || b.size(0) == groups),
              "the operands must have ", groups, " groups");
  for (const int64_t size : {a.size(-1), b.size(-1)}) {
    TORCH_CHECK(size * a.element_size() % 16 == 0 || a.dim() == b.dim(),
                "a row must have a multiple of 16 bytes");
  }
  at::DimVector shape = {a.size(-2), b.size(-1)};
  if (a.dim() == b.dim()) shape.insert(shape.begin(), groups);
  return {
      a.new_empty(shape, call["out_dtype"].toOptional<at::ScalarType>().value_or(a.scalar_type()))};
}

// It takes what cuBLAS takes.
Returned ScaledMatmul(const KernelCall& call) {
  const at::Tensor a = call.Tensor("self"), b = call.Tensor("mat2");
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.size(1) == b.size(0), "the operands ", a.sizes(),
              " and ", b.sizes(), " do not match");
  TORCH_CHECK(b.size(0) % 16 == 0 && b.size(1) % 16 == 0, "mat2 must have multiples of 16");
  return {a.new_empty({a.size(0), b.size(1)},
                      call["out_dtype"].toOptional<at::ScalarType>().value_or(a.scalar_type()))};
}

// The broadcast batch dimensions of two stacks of matrices, followed by `rows` and `columns`.
at::DimVector Stacked(const at::Tensor& a, const at::Tensor& b, int64_t rows, int64_t columns) {
  TORCH_CHECK(a.dim() >= 2 && b.dim() >= 2, "the operands must have at least 2 dimensions");
  at::DimVector shape =
      at::infer_size_dimvector(a.sizes().slice(0, a.dim() - 2), b.sizes().slice(0, b.dim() - 2));
  shape.append({rows, columns});
  return shape;
}

// As LAPACK does, it stores the solution column by column.
Returned SolveTriangular(const KernelCall& call) {
  const at::Tensor a = call.Tensor("self"), b = call.Tensor("B");
  TORCH_CHECK(a.size(-1) == a.size(-2) && a.size(-1) == b.size(call.Bool("left") ? -2 : -1),
              "the operands ", a.sizes(), " and ", b.sizes(), " do not match");
  return {b.new_empty(Stacked(a, b, b.size(-1), b.size(-2))).transpose_(-2, -1)};
}

Returned Distances(const KernelCall& call) {
  const at::Tensor a = call.Tensor("x1"), b = call.Tensor("x2");
  TORCH_CHECK(a.size(-1) == b.size(-1), "the points must have equal lengths");
  return {a.new_empty(Stacked(a, b, a.size(-2), b.size(-2)))};
}

Returned DistancesBackward(const KernelCall& call) {
  const at::Tensor a = call.Tensor("x1");
  return {a.new_empty(Stacked(a, call.Tensor("x2"), a.size(-2), a.size(-1)))};
}

// A Fourier transform may change the length of the last of its dimensions.
int64_t LastTransformed(const KernelCall& call) {
  const at::DimVector dims = call.Ints("dim");
  TORCH_CHECK(!dims.empty(), "dim is empty");
  return at::maybe_wrap_dim(dims.back(), call.Tensor("self").dim(), /*wrap_scalar=*/false);
}

Returned FourierOfReal(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  at::DimVector shape(input.sizes());
  int64_t& length = shape[LastTransformed(call)];
  if (call.Bool("onesided")) length = length / 2 + 1;
  return {input.new_empty(shape, c10::toComplexType(input.scalar_type()))};
}

Returned FourierToReal(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  at::DimVector shape(input.sizes());
  shape[LastTransformed(call)] = call.Int("last_dim_size");
  return {input.new_empty(shape, c10::toRealValueType(input.scalar_type()))};
}

}  // namespace

std::vector<MetaKernel> LinearAlgebraKernels() {
  return {
      {"aten::dot", [](const KernelCall& call) { return Dot(call, "tensor"); }},
      {"aten::vdot", [](const KernelCall& call) { return Dot(call, "other"); }},
      {"aten::_grouped_mm", GroupedMatmul},
      {"aten::_scaled_mm", ScaledMatmul},
      {"aten::linalg_solve_triangular", SolveTriangular},
      {"aten::linalg_matrix_exp", ContiguousSelf},
      {"aten::_cdist_forward", Distances},
      {"aten::_cdist_backward", DistancesBackward},
      {"aten::_fft_c2c", ContiguousSelf},
      {"aten::_fft_r2c", FourierOfReal},
      {"aten::_fft_c2r", FourierToReal},
  };
}

}  // namespace meshplan

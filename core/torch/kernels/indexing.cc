#include <ATen/ExpandUtils.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/ops/empty_like.h>

#include "core/torch/kernels/meta.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

void CheckIndices(const at::Tensor& indices) {
  TORCH_CHECK(indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt,
              "indices must be int64 or int32");
}

Returned IndexSelect(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self"), index = call.Tensor("index");
  CheckIndices(index);
  TORCH_CHECK(index.dim() <= 1, "index must be a vector");
  const int64_t dim = at::maybe_wrap_dim(call.Int("dim"), input.dim());
  at::DimVector shape(input.sizes());
  if (!shape.empty()) shape[dim] = index.numel();
  return {input.new_empty(shape)};
}

Returned EmbeddingBackward(const KernelCall& call) {
  CheckIndices(call.Tensor("indices"));
  const at::Tensor gradient = call.Tensor("grad_output").contiguous();
  return {gradient.new_empty({call.Int("num_weights"), gradient.size(-1)})};
}

// The bags, and for backward: each index's bag, each bag's size, and where each maximum was.
Returned EmbeddingBag(const KernelCall& call) {
  enum Mode { kSum, kMean, kMax };
  const at::Tensor weight = call.Tensor("weight"), indices = call.Tensor("indices");
  const at::Tensor offsets = call.Tensor("offsets");
  CheckIndices(indices);
  TORCH_CHECK(weight.dim() == 2 && indices.dim() == 1 && offsets.dim() == 1,
              "weight must be a matrix, and indices and offsets vectors");
  const int64_t mode = call.Int("mode"), bags = offsets.size(0) - call.Bool("include_last_offset");
  const at::DimVector shape = {bags, weight.size(1)};
  // The CPU sums without looking up bags where it can, and else counts one index more.
  const bool sums_fast =
      mode == kSum && weight.scalar_type() != at::kDouble && call.Int("padding_idx") < 0;
  const at::Tensor bag_of = call.on_cuda() ? Contiguous(indices)
                            : sums_fast
                                ? indices.new_empty({0})
                                : indices.new_empty({indices.size(0) + 1}).resize_(indices.sizes());
  return {weight.new_empty(shape), bag_of, Contiguous(offsets),
          indices.new_empty(mode == kMax ? shape : at::DimVector{call.on_cuda() ? 0 : bags})};
}

Returned EmbeddingBagBackward(const KernelCall& call) {
  const at::Tensor gradient = call.Tensor("grad");
  return {gradient.new_empty({call.Int("num_weights"), gradient.size(-1)})};
}

Returned SampleWeightsBackward(const KernelCall& call) {
  return {call.Tensor("grad").new_empty(call.Tensor("indices").sizes())};
}

Returned Take(const KernelCall& call) {
  CheckIndices(call.Tensor("index"));
  return {call.Tensor("self").new_empty(call.Tensor("index").sizes())};
}

// Where each element of `self` belongs in a sorted sequence.
Returned Positions(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  return {input.new_empty(input.sizes(), call.Bool("out_int32") ? at::kInt : at::kLong)};
}

Returned Multinomial(const KernelCall& call) {
  const at::Tensor weights = call.Tensor("self");
  TORCH_CHECK(weights.dim() == 1 || weights.dim() == 2, "the input must have 1 or 2 dimensions");
  at::DimVector shape(weights.sizes());
  shape.back() = call.Int("num_samples");
  return {weights.new_empty(shape, at::kLong)};
}

Returned Permutation(const KernelCall& call) {
  return {call.Tensor("out").resize_({call.Int("n")})};
}

Returned IndexPut(const KernelCall& call) {
  const at::Tensor self = call.Tensor("self");
  TORCH_CHECK(std::ssize(call["indices"].toListRef()) <= self.dim(), "too many indices");
  TORCH_CHECK(call.Tensor("values").dtype() == self.dtype(), "values must have the dtype of self");
  return {self};
}

Returned IndexFill(const KernelCall& call) {
  const at::Tensor self = call.Tensor("self");
  CheckIndices(call.Tensor("index"));
  at::maybe_wrap_dim(call.Int("dim"), self.dim());
  return {self};
}

Returned MaskedScatter(const KernelCall& call) {
  const at::Tensor self = call.Tensor("self"), mask = call.Tensor("mask");
  TORCH_CHECK(mask.scalar_type() == at::kBool && at::is_expandable_to(mask.sizes(), self.sizes()),
              "mask must be boolean, and broadcast to ", self.sizes());
  return {self};
}

Returned TruePositions(const KernelCall& call) {
  const at::Tensor mask = call.Tensor("self");
  return {mask.new_empty({call.Int("size"), mask.dim()}, at::kLong)};
}

Returned RepeatedPositions(const KernelCall& call) {
  const at::Tensor repeats = call.Tensor("repeats");
  TORCH_CHECK(!call["output_size"].isNone(), kNeedsValues, ". Give it output_size");
  TORCH_CHECK(repeats.dim() == 1, "repeats must be a vector");
  return {repeats.new_empty({call.Int("output_size")})};
}

Returned Flip(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  at::dim_list_to_bitset(call.Ints("dims"), input.dim());
  return {at::empty_like(input)};
}

Returned Roll(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  const at::DimVector dims = call.Ints("dims");
  TORCH_CHECK(call.Ints("shifts").size() == std::max<size_t>(dims.size(), 1),
              "it needs one shift for each dimension");
  for (int64_t dim : dims) at::maybe_wrap_dim(dim, input.dim());
  // The CPU concatenates two slices, which keeps channels last.
  const bool is_contiguous = call.on_cuda() || dims.empty();
  return {at::empty_like(
      input, is_contiguous ? at::MemoryFormat::Contiguous : input.suggest_memory_format())};
}

Returned UnfoldBackward(const KernelCall& call) {
  return {call.Tensor("grad_in").new_empty(call.Ints("input_sizes"))};
}

}  // namespace

std::vector<MetaKernel> IndexingKernels() {
  return {
      {"aten::index_select", IndexSelect},
      {"aten::embedding_dense_backward", EmbeddingBackward},
      {"aten::_embedding_bag", EmbeddingBag},
      {"aten::_embedding_bag_forward_only", EmbeddingBag},
      {"aten::_embedding_bag_backward", EmbeddingBagBackward},
      {"aten::_embedding_bag_per_sample_weights_backward", SampleWeightsBackward},
      {"aten::take", Take},
      {"aten::bucketize.Tensor", Positions},
      {"aten::searchsorted.Tensor", Positions},
      {"aten::multinomial", Multinomial},
      {"aten::randperm.generator_out", Permutation},
      {"aten::_index_put_impl_", IndexPut},
      {"aten::index_fill_.int_Scalar", IndexFill},
      {"aten::index_fill_.int_Tensor", IndexFill},
      {"aten::masked_scatter_", MaskedScatter},
      {"aten::nonzero_static", TruePositions},
      {"aten::repeat_interleave.Tensor", RepeatedPositions},
      {"aten::flip", Flip},
      {"aten::roll", Roll},
      {"aten::unfold_backward", UnfoldBackward},
  };
}

}  // namespace meshplan

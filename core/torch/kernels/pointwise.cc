#include "core/torch/ops/pointwise.h"

#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>

#include "core/torch/kernels/meta.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

// Runs the real kernel on single elements, which checks the dtypes and tells the results'.
Returned RunOnOneElement(const KernelCall& call) {
  Returned stack(call.args().begin(), call.args().end());
  for (c10::IValue& arg : stack) {
    if (!arg.isTensor() || !arg.toTensor().defined() || !arg.toTensor().is_meta()) continue;
    // Type promotion gives less weight to a tensor without dimensions.
    const at::DimVector shape(arg.toTensor().dim(), 1);
    arg = at::ones(shape, arg.toTensor().scalar_type());
  }
  call.op().callBoxed(stack);
  return stack;
}

at::Tensor Broadcast(c10::ArrayRef<at::Tensor> operands, at::ScalarType dtype) {
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false)
      .check_all_same_device(false)
      .declare_static_dtype_and_device(dtype, at::kMeta)
      .add_owned_output(at::Tensor());
  for (const at::Tensor& operand : operands) config.add_const_input(operand);
  return config.build().output();
}

// Any pointwise operator: functional, in place, or with `out`.
Returned Pointwise(const KernelCall& call) {
  Tensors read, written;
  for (size_t i = 0; i < call.args().size(); ++i) {
    const c10::Argument& formal = call.schema().arguments()[i];
    ForEachTensor(call.args().slice(i, 1), [&](const at::Tensor& tensor) {
      if (!formal.is_out()) read.push_back(tensor);
      if (formal.alias_info() != nullptr) written.push_back(tensor);
    });
  }
  Returned results = RunOnOneElement(call);
  if (written.empty()) {
    for (c10::IValue& result : results) result = Broadcast(read, result.toTensor().scalar_type());
    return results;
  }
  at::DimVector shape;
  for (const at::Tensor& operand : read) shape = at::infer_size_dimvector(shape, operand.sizes());
  for (const at::Tensor& result : written) {
    if (result.numel() == 0) result.resize_(shape);
    TORCH_CHECK(result.sizes().equals(shape), "a result of shape ", at::IntArrayRef(shape),
                " cannot be written to ", result.sizes());
  }
  return {written.begin(), written.end()};
}

Returned Dropout(const KernelCall& call) {
  const at::Tensor input = call.Tensor("input");
  const double p = call["p"].toDouble();
  TORCH_CHECK(p >= 0 && p <= 1, "p must be between 0 and 1");
  const at::Tensor mask = at::empty_like(input, at::kBool);
  return {at::empty_like(input), mask};
}

// Only the CPU fills the buffer.
Returned LogSigmoid(const KernelCall& call) {
  const at::Tensor input = call.Tensor("self");
  return {input.new_empty(input.sizes()),
          call.on_cuda() ? input.new_empty({0}) : input.new_empty(input.sizes())};
}

Returned LikeSelf(const KernelCall& call) { return {at::empty_like(call.Tensor("self"))}; }

// It also returns where the gradient passes.
Returned FakeQuantize(const KernelCall& call) {
  return {at::empty_like(call.Tensor("self")), at::empty_like(call.Tensor("self"), at::kBool)};
}

// Running these for real would advance the process's random numbers.
Returned RandomFill(const KernelCall& call) { return {call.Tensor("self")}; }

bool HasMetaKernel(const c10::OperatorHandle& op) {
  using Key = c10::DispatchKey;
  return std::ranges::any_of(
      std::array{Key::Meta, Key::CompositeImplicitAutograd, Key::CompositeExplicitAutograd,
                 Key::CompositeExplicitAutogradNonFunctional},
      [&](Key key) { return op.hasKernelForDispatchKey(key); });
}

}  // namespace

std::vector<MetaKernel> PointwiseKernels() {
  std::vector<MetaKernel> kernels = {
      // These resize an empty result, which would lose the operand's strides.
      {"aten::abs", Pointwise},
      {"aten::logical_and", Pointwise},
      {"aten::logical_not", Pointwise},
      {"aten::logical_or", Pointwise},
      {"aten::logical_xor", Pointwise},
      // Their composites are for devices that have no kernel.
      {"aten::mish_backward", Pointwise},
      {"aten::silu_backward", Pointwise},
      // Graphs hold `prelu`, which gives these a slope that broadcasts.
      {"aten::_prelu_kernel", Pointwise},
      {"aten::_prelu_kernel_backward", Pointwise},

      {"aten::log_sigmoid_forward", LogSigmoid},
      {"aten::log_sigmoid_backward", LikeSelf},
      {"aten::glu_backward", ContiguousSelf},
      {"aten::fake_quantize_per_tensor_affine_cachemask", FakeQuantize},
      {"aten::fake_quantize_per_channel_affine_cachemask", FakeQuantize},
      {"aten::_fake_quantize_per_tensor_affine_cachemask_tensor_qparams", FakeQuantize},
      {"aten::_fused_moving_avg_obs_fq_helper", FakeQuantize},
      {"aten::native_dropout", Dropout},
      {"aten::rrelu_with_noise", ContiguousSelf},
      {"aten::poisson", ContiguousSelf},
      {"aten::bernoulli_.float", RandomFill},
      {"aten::bernoulli_.Tensor", RandomFill},
      {"aten::exponential_", RandomFill},
  };
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !IsPointwise(*op) || op->hasTag(at::Tag::data_dependent_output)) continue;
    const std::string key = c10::toString(name);
    const auto is_listed = [&](const MetaKernel& kernel) { return kernel.op == key; };
    if (!HasMetaKernel(*op) && std::ranges::none_of(kernels, is_listed))
      kernels.push_back({key, Pointwise});
  }
  return kernels;
}

}  // namespace meshplan

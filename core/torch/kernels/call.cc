#include "core/torch/kernels/call.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace meshplan {

const c10::FunctionSchema& KernelCall::schema() const { return op_.schema(); }

bool KernelCall::Has(std::string_view name) const {
  return schema().argumentIndexWithName(name).has_value();
}

const c10::IValue& KernelCall::operator[](std::string_view name) const {
  return args_[schema().argumentIndexWithName(name).value()];
}

at::Tensor KernelCall::Tensor(std::string_view name) const {
  const c10::IValue& value = (*this)[name];
  return value.isNone() ? at::Tensor() : value.toTensor();
}

at::DimVector KernelCall::PerDimension(std::string_view name, size_t dims, int64_t least) const {
  at::DimVector values = Ints(name);
  if (values.size() == 1) values = at::DimVector(dims, values[0]);
  TORCH_CHECK(values.size() == dims, name, " must have 1 or ", dims, " entries");
  for (int64_t value : values) TORCH_CHECK(value >= least, name, " must be at least ", least);
  return values;
}

bool KernelCall::Wants(int result, std::string_view mask) const {
  return (*this)[mask].toListRef().at(result).toBool();
}

void ForEachTensor(c10::ArrayRef<c10::IValue> values,
                   absl::FunctionRef<void(const at::Tensor&)> visit) {
  for (const c10::IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
    if (value.isList()) ForEachTensor(value.toListRef(), visit);
  }
}

}  // namespace meshplan

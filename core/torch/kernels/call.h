// What the tables of this folder are given: one call of a kernel on the fake device.

#ifndef MESHPLAN_CORE_TORCH_KERNELS_CALL_H_
#define MESHPLAN_CORE_TORCH_KERNELS_CALL_H_

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <cstdint>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "core/graph/tensor_type.h"

namespace c10 {
class OperatorHandle;
struct FunctionSchema;
}  // namespace c10

namespace meshplan {

// An operator and its arguments, as the dispatcher hands them to a kernel. Arguments are read by
// their names in the schema.
class KernelCall {
 public:
  KernelCall(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> args, DeviceType device)
      : op_(op), args_(args), device_(device) {}

  const c10::OperatorHandle& op() const { return op_; }
  const c10::FunctionSchema& schema() const;
  c10::ArrayRef<c10::IValue> args() const { return args_; }
  bool on_cuda() const { return device_ == DeviceType::kCuda; }

  bool Has(std::string_view name) const;
  const c10::IValue& operator[](std::string_view name) const;
  at::Tensor Tensor(std::string_view name) const;  // Undefined for None.
  int64_t Int(std::string_view name) const { return (*this)[name].toInt(); }
  bool Bool(std::string_view name) const { return (*this)[name].toBool(); }
  at::DimVector Ints(std::string_view name) const { return (*this)[name].toDimVector(); }

  // An entry of at least `least` for each of `dims` dimensions, from a list that may have one for
  // all.
  at::DimVector PerDimension(std::string_view name, size_t dims, int64_t least) const;

  // Whether a backward operator's mask asks for this result.
  bool Wants(int result, std::string_view mask = "output_mask") const;

 private:
  const c10::OperatorHandle& op_;
  c10::ArrayRef<c10::IValue> args_;
  DeviceType device_;
};

// Visits the defined tensors among `values`, and in their lists.
void ForEachTensor(c10::ArrayRef<c10::IValue> values,
                   absl::FunctionRef<void(const at::Tensor&)> visit);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_KERNELS_CALL_H_

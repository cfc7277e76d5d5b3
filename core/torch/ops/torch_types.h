// Between LibTorch's types and errors, and ours. Code in core/torch may throw as LibTorch does, and
// `Catch` turns that into a status where it leaves the folder.

#ifndef MESHPLAN_CORE_TORCH_OPS_TORCH_TYPES_H_
#define MESHPLAN_CORE_TORCH_OPS_TORCH_TYPES_H_

#include <ATen/core/TensorBase.h>

#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "core/graph/tensor_type.h"

using Tensors = std::vector<at::Tensor>;

namespace meshplan {

at::ScalarType ToTorch(DType dtype);

// These throw for an element type that graphs do not have.
DType DTypeOf(at::ScalarType type);
TensorType TypeOf(const at::TensorBase& tensor);

inline constexpr char kNeedsValues[] =
    "its result depends on the values in a tensor, which a graph does not have";

// Runs `body`. What it throws becomes an INVALID_ARGUMENT of one line.
absl::Status Catch(absl::FunctionRef<void()> body);

// The reverse of `Catch`, for code that LibTorch calls.
template <typename T>
T OrThrow(absl::StatusOr<T> result) {
  TORCH_CHECK(result.ok(), result.status().message());
  return *std::move(result);
}

// Without it, LibTorch's warnings would go to the standard error of a server.
c10::WarningHandler* SilentHandler();

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_OPS_TORCH_TYPES_H_

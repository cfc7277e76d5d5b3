// The type of a tensor: its element type, shape and strides. Shapes and strides count elements, and
// only functions named `bytes` count bytes.

#ifndef MESHPLAN_CORE_GRAPH_TENSOR_TYPE_H_
#define MESHPLAN_CORE_GRAPH_TENSOR_TYPE_H_

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "core/sizes/size.h"

namespace meshplan {

// An element type of PyTorch. Compare it with the result of `Named`, or with the constants below.
class DType {
 public:
  static const DType kFloat32, kFloat16, kBFloat16, kInt64, kBool;

  // `name` is PyTorch's, without "torch.".
  static std::optional<DType> Named(std::string_view name);

  constexpr DType() = default;  // float32

  std::string_view name() const;
  int64_t bytes() const;
  bool is_differentiable() const;  // Floating-point or complex.

  bool operator==(const DType&) const = default;

 private:
  explicit constexpr DType(uint8_t row) : row_(row) {}

  uint8_t row_ = 0;
};

using Shape = absl::InlinedVector<int64_t, 6>;

// A tensor without its data. Validation has made sure that its sizes do not overflow.
struct TensorType {
  DType dtype;
  Shape shape;
  Shape strides;  // In elements. Empty means contiguous.
  Sizes sizes;    // Of which `shape` has the bounds. Empty if none differs between batches.

  int rank() const { return static_cast<int>(shape.size()); }
  Size size(int dim) const { return sizes.empty() ? shape[dim] : sizes[dim]; }
  Sizes dimensions() const { return sizes.empty() ? Sizes(shape.begin(), shape.end()) : sizes; }
  int64_t elements() const;
  int64_t bytes() const { return elements() * dtype.bytes(); }

  // So that equal types compare equal. The type need not be valid.
  void DropContiguousStrides();

  bool operator==(const TensorType&) const = default;
};

// It decides which kernels PyTorch picks, and so what they save.
enum class DeviceType { kCpu, kCuda };

}  // namespace meshplan

#endif  // MESHPLAN_CORE_GRAPH_TENSOR_TYPE_H_

#include "core/graph/tensor_type.h"

#include <functional>
#include <iterator>
#include <numeric>

namespace meshplan {
namespace {

struct DTypeRow {
  std::string_view name;
  int64_t bytes;
  bool is_differentiable;
};

// The first rows are in the order of DType's constants.
constexpr DTypeRow kDTypes[] = {
    {"float32", 4, true},        {"float16", 2, true},
    {"bfloat16", 2, true},       {"int64", 8, false},
    {"bool", 1, false},          {"float64", 8, true},
    {"int8", 1, false},          {"int16", 2, false},
    {"int32", 4, false},         {"uint8", 1, false},
    {"uint16", 2, false},        {"uint32", 4, false},
    {"uint64", 8, false},        {"complex32", 4, true},
    {"complex64", 8, true},      {"complex128", 16, true},
    {"float8_e4m3fn", 1, true},  {"float8_e4m3fnuz", 1, true},
    {"float8_e5m2", 1, true},    {"float8_e5m2fnuz", 1, true},
    {"float8_e8m0fnu", 1, true}, {"float4_e2m1fn_x2", 1, true},
    {"qint8", 1, false},         {"quint8", 1, false},
    {"qint32", 4, false},        {"quint4x2", 1, false},
    {"quint2x4", 1, false},
};

}  // namespace

constexpr DType DType::kFloat32{0}, DType::kFloat16{1}, DType::kBFloat16{2}, DType::kInt64{3},
    DType::kBool{4};

std::optional<DType> DType::Named(std::string_view name) {
  for (size_t row = 0; row < std::size(kDTypes); ++row) {
    if (kDTypes[row].name == name) return DType(row);
  }
  return std::nullopt;
}

std::string_view DType::name() const { return kDTypes[row_].name; }
int64_t DType::bytes() const { return kDTypes[row_].bytes; }
bool DType::is_differentiable() const { return kDTypes[row_].is_differentiable; }

int64_t TensorType::elements() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

void TensorType::DropContiguousStrides() {
  if (strides.size() != shape.size()) return;
  int64_t stride = 1;
  for (int dim = rank() - 1; dim >= 0; --dim) {
    if (strides[dim] != stride || __builtin_mul_overflow(stride, shape[dim], &stride)) return;
  }
  if (stride > 0) strides.clear();
}

}  // namespace meshplan

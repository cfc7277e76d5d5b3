// Arithmetic on sizes that throws on overflow, as LibTorch's does. It runs inside LibTorch's calls,
// which have no other way to fail.

#ifndef MESHPLAN_CORE_BASE_CHECKED_H_
#define MESHPLAN_CORE_BASE_CHECKED_H_

#include <cstdint>
#include <stdexcept>

namespace meshplan {

template <typename... Terms>
int64_t CheckedSum(int64_t sum, Terms... terms) {
  if ((__builtin_add_overflow(sum, terms, &sum) || ...)) {
    throw std::overflow_error("a size overflows 64 bits");
  }
  return sum;
}

template <typename... Factors>
int64_t CheckedProduct(int64_t product, Factors... factors) {
  if ((__builtin_mul_overflow(product, factors, &product) || ...)) {
    throw std::overflow_error("a size overflows 64 bits");
  }
  return product;
}

inline int64_t RoundUp(int64_t value, int64_t unit) {
  return CheckedSum(value, unit - 1) / unit * unit;
}

}  // namespace meshplan

#endif  // MESHPLAN_CORE_BASE_CHECKED_H_

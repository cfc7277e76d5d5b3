#include "core/solver/primitives/min_plus.h"

#include <algorithm>
#include <cstddef>
#include <limits>

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "core/solver/primitives/min_plus.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace meshplan::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Computes `width` columns, at most one vector, of the rows from `row` on. Four rows share each
// load of b, and hide the latency of each other's minimum. Past the end, the last row repeats.
HWY_INLINE void Tile(const float* a, const float* b, size_t row, size_t m, size_t k, size_t n,
                     size_t width, float* out) {
  const hn::ScalableTag<float> d;
  const size_t r0 = row, r1 = std::min(row + 1, m - 1), r2 = std::min(row + 2, m - 1),
               r3 = std::min(row + 3, m - 1);
  auto min0 = hn::Set(d, std::numeric_limits<float>::infinity()), min1 = min0, min2 = min0,
       min3 = min0;
  for (size_t l = 0; l < k; ++l) {
    const auto from_b = hn::LoadN(d, b + l * n, width);
    min0 = hn::Min(min0, hn::Add(hn::Set(d, a[r0 * k + l]), from_b));
    min1 = hn::Min(min1, hn::Add(hn::Set(d, a[r1 * k + l]), from_b));
    min2 = hn::Min(min2, hn::Add(hn::Set(d, a[r2 * k + l]), from_b));
    min3 = hn::Min(min3, hn::Add(hn::Set(d, a[r3 * k + l]), from_b));
  }
  hn::StoreN(min0, d, out + r0 * n, width);
  hn::StoreN(min1, d, out + r1 * n, width);
  hn::StoreN(min2, d, out + r2 * n, width);
  hn::StoreN(min3, d, out + r3 * n, width);
}

void Product(const float* a, const float* b, size_t m, size_t k, size_t n, float* out) {
  const size_t lanes = hn::Lanes(hn::ScalableTag<float>());
  for (size_t row = 0; row < m; row += 4) {
    size_t column = 0;
    for (; column + lanes <= n; column += lanes) {
      Tile(a, b + column, row, m, k, n, lanes, out + column);
    }
    if (column < n) Tile(a, b + column, row, m, k, n, n - column, out + column);
  }
}

const char* Target() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace meshplan::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace meshplan {

HWY_EXPORT(Product);
HWY_EXPORT(Target);

void MinPlus(const float* a, const float* b, int m, int k, int n, float* out) {
  HWY_DYNAMIC_DISPATCH(Product)(a, b, m, k, n, out);
}

const char* MinPlusTarget() { return HWY_DYNAMIC_DISPATCH(Target)(); }

}  // namespace meshplan
#endif

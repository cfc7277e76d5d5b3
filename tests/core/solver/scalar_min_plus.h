#ifndef MESHPLAN_TESTS_CORE_SOLVER_SCALAR_MIN_PLUS_H_
#define MESHPLAN_TESTS_CORE_SOLVER_SCALAR_MIN_PLUS_H_

#include <algorithm>
#include <cstddef>
#include <limits>

namespace meshplan {

// `MinPlus` as plain loops, in the order that reads memory best.
inline void ScalarMinPlus(const float* a, const float* b, size_t m, size_t k, size_t n,
                          float* out) {
  std::fill_n(out, m * n, std::numeric_limits<float>::infinity());
  for (size_t i = 0; i < m; ++i) {
    for (size_t l = 0; l < k; ++l) {
      const float from_a = a[i * k + l];
      for (size_t j = 0; j < n; ++j)
        out[i * n + j] = std::min(out[i * n + j], from_a + b[l * n + j]);
    }
  }
}

}  // namespace meshplan

#endif  // MESHPLAN_TESTS_CORE_SOLVER_SCALAR_MIN_PLUS_H_

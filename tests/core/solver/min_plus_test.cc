#include "core/solver/primitives/min_plus.h"

#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "tests/core/solver/scalar_min_plus.h"

namespace meshplan {
namespace {

TEST(MinPlus, EqualsTheScalarFormOnEveryInstructionSet) {
  const int64_t supported = hwy::SupportedTargets();
  for (int64_t left = supported; left != 0; left &= left - 1) {
    hwy::SetSupportedTargetsForTest(left);
    std::mt19937 random(1);
    for (int trial = 0; trial < 100; ++trial) {
      const int m = 1 + random() % 9, k = 1 + random() % 20, n = 1 + random() % 70;
      std::vector<float> a, b, expected(size_t{1} * m * n + 1, -1), actual = expected;
      for (int i = 0; i < m * k; ++i) a.push_back(std::normal_distribution<float>()(random));
      for (int i = 0; i < k * n; ++i) b.push_back(std::normal_distribution<float>()(random));
      ScalarMinPlus(a.data(), b.data(), m, k, n, expected.data());
      MinPlus(a.data(), b.data(), m, k, n, actual.data());
      ASSERT_EQ(actual, expected) << MinPlusTarget() << " " << m << "x" << k << "x" << n;
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

}  // namespace
}  // namespace meshplan

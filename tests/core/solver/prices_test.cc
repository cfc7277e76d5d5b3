#include "core/solver/primitives/prices.h"

#include <algorithm>
#include <random>
#include <utility>
#include <vector>

#include "core/solver/primitives/peak_tree.h"
#include "gtest/gtest.h"

namespace meshplan {
namespace {

TEST(PeakTree, AgreesWithAPlainListAndWithATally) {
  std::mt19937 random(0);
  for (int size : {1, 2, 5, 16, 37}) {
    std::vector<double> heights(size);
    PeakTree profile(heights);
    Tally tally(size);
    const auto any_span = [&] {
      const Moment begin = random() % size;
      return Span{begin, static_cast<Moment>(begin + 1 + random() % (size - begin))};
    };
    for (int step = 0; step < 200; ++step) {
      const Span span = any_span(), asked = any_span();
      const double amount = random() % 21 - 10.0;
      profile.Add(span, amount);
      tally.Add(span, amount);
      for (Moment moment = span.begin; moment < span.end; ++moment) heights[moment] += amount;
      ASSERT_EQ(profile.Peak(), std::ranges::max(heights));
      ASSERT_EQ(heights[profile.PeakMoment()], profile.Peak());
      ASSERT_EQ(profile.Peak(asked),
                *std::max_element(heights.begin() + asked.begin, heights.begin() + asked.end));
    }
    EXPECT_EQ(std::move(tally).ByMoment(), heights);
  }
}

// One thing overflows at moment 1 unless 6 is paid, and another at moment 3 unless 40 is.
TEST(PriceSteps, SettleWhereEachChoiceIsEven) {
  Prices prices;
  PriceSteps steps;
  double step = 1;
  for (int taken = 0; taken < 300; ++taken, step *= 0.97) {
    const auto excess = [&](Moment moment, double cost) {
      return prices.Of({moment, moment + 1}) * 2 < cost ? 1.0 : -1.0;
    };
    steps.Take(PeakTree({-1, excess(1, 6), -1, excess(3, 40)}), step, prices);
  }
  EXPECT_NEAR(prices.Of({0, 2}), 3, 0.01);
  EXPECT_NEAR(prices.Of({2, 4}), 20, 0.01);
  EXPECT_NEAR(prices.WorthOf({100, 1, 100, 2}), 43, 0.1);
}

}  // namespace
}  // namespace meshplan

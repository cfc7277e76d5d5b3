#include "core/recompute/rotor.h"

#include <algorithm>
#include <limits>
#include <random>
#include <vector>

#include "core/recompute/simulate.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"

namespace meshplan {
namespace {

using enum Operation::Kind;

// Sizes of 0 are common, and every third chain has an `xbar` below its `x`, or its own gradients.
Chain RandomChain(int seed, int length, int64_t largest = 6, int64_t longest = 20) {
  std::mt19937_64 random(seed);
  const auto size = [&] { return static_cast<int64_t>(random() % (largest + 1)); };
  Chain chain;
  for (int i = 0; i <= length; ++i) {
    if (i < length) chain.ftime.push_back(random() % longest);
    if (i < length) chain.ftmp.push_back(size());
    chain.btime.push_back(random() % longest);
    chain.btmp.push_back(size());
    chain.x.push_back(size());
    chain.xbar.push_back(size() + (seed % 3 == 0 ? 0 : chain.x.back() + size()));
    if (seed % 3 == 1) chain.gradient.push_back(size());
  }
  return chain;
}

// Every list of regions inside the stages from `begin` to before `end`. Unless the loss follows,
// a region that reaches the end would only run twice in a row.
std::vector<std::vector<Region>> AllRegions(int begin, int end, bool has_loss) {
  if (begin == end) return {{}};
  std::vector<std::vector<Region>> all = AllRegions(begin + 1, end, has_loss);
  for (int cut = begin + 1; cut < end + has_loss; ++cut) {
    for (const std::vector<Region>& inside : AllRegions(begin, cut, false)) {
      for (const std::vector<Region>& after : AllRegions(cut, end, has_loss)) {
        std::vector<Region>& regions = all.emplace_back(1, Region{begin, cut});
        regions.insert(regions.end(), inside.begin(), inside.end());
        regions.insert(regions.end(), after.begin(), after.end());
      }
    }
  }
  return all;
}

void ExpectBruteForce(const Chain& chain) {
  std::vector<Simulation> all;
  for (const std::vector<Region>& regions : AllRegions(0, chain.length(), true)) {
    const Sequence sequence = SequenceOf(regions, chain.length());
    ASSERT_EQ(RegionsOf(sequence), regions);
    all.push_back(*Simulate(chain, sequence));
  }
  const auto [least, most] = std::ranges::minmax(all, {}, &Simulation::peak);
  const Rotor rotor(chain, most.peak);
  ASSERT_EQ(rotor.min_budget(), least.peak) << chain.ToString();
  EXPECT_FALSE(rotor.Fastest(least.peak - 1));
  for (int64_t budget = least.peak; budget <= most.peak; ++budget) {
    double best = std::numeric_limits<double>::infinity();
    for (const auto& [time, peak] : all) best = peak <= budget ? std::min(best, time) : best;
    const Simulation found = *Simulate(chain, *rotor.Fastest(budget));
    ASSERT_LE(found.peak, budget);
    ASSERT_EQ(found.time, best) << chain.ToString() << " in " << budget;
  }
}

TEST(Rotor, EqualsBruteForceWithEveryInstructionSet) {
  for (int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (int seed = 0; seed < 90; ++seed) ExpectBruteForce(RandomChain(seed, seed % 7 % 6));
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Rotor, TellsApartWholeTimesThatAFloatWouldNot) {
  for (int seed = 0; seed < 30; ++seed) {
    Chain chain = RandomChain(seed, 5);
    for (double& time : chain.ftime) time += 1e12;
    ExpectBruteForce(chain);
  }
}

TEST(Rotor, WithFewSlotsItIsNeverOverBudgetAndCloseToTheBest) {
  for (int seed = 0; seed < 6; ++seed) {
    const Chain chain = RandomChain(seed, 40, 200);
    const int64_t most = Simulate(chain, SequenceOf({}, 40))->peak;
    const Rotor exact(chain, most), coarse(chain, most, 500);
    for (int64_t budget = exact.min_budget(); budget < most; budget += budget / 7) {
      const Simulation found = *Simulate(chain, *coarse.Fastest(budget));
      const double best = Simulate(chain, *exact.Fastest(budget))->time;
      EXPECT_LE(found.peak, budget);
      EXPECT_GE(found.time, best);
      if (budget > 2 * exact.min_budget()) EXPECT_LE(found.time, best * 1.02);
    }
  }
}

const Chain kTwo = {{3, 5}, {7, 11, 13}, {1, 2, 3}, {1, 5, 6}, {0, 9}, {4, 0, 2}};

TEST(Sequence, FlattensPrintsShiftsAndCosts) {
  const Sequence inner{{Operation{kForward, 0, 1}, Operation{kLoss}, Operation{kWriteMemory, 1}}};
  const Sequence outer{{Operation{kForward, 1}, inner, Operation{kReadMemory, 1},
                        Operation{kBackward, 1}, Operation{kDiscardMemory, 0}}};
  EXPECT_EQ(outer.ToString(), "F_1 F_0->1 L WM_1 RM_1 B_1 DM_0");
  EXPECT_EQ(outer.Shifted(2).ToString(), "F_3 F_2->3 L WM_3 RM_3 B_3 DM_2");
  EXPECT_EQ(outer.Cost(), 4);
  EXPECT_EQ(outer.Cost(&kTwo), 5 + 8 + 11);
  EXPECT_EQ(SequenceOf({{0, 3}, {0, 2}}, 4).ToString(),
            "CF_0 F_1->2 Fe_3 L B_3 CF_0 Fn_1 Fe_2 B_2 Fe_0 Fe_1 B_1 B_0");
}

TEST(Simulate, CountsByHandAndRefusesMissingOperands) {
  const auto [time, peak] = *Simulate(kTwo, SequenceOf({{0, 1}}, 2));
  EXPECT_EQ(time, 3 + 5 + 13 + 11 + 3 + 7);
  EXPECT_EQ(peak, 1 + 2 + 6 + 9);  // In Fe_1.
  const Operation keep{kForwardEnable, 0}, drop{kForwardNoGrad, 0};
  EXPECT_EQ(Simulate(kTwo, {{drop, keep}}).status().message(), "Fe_0 lacks an operand");
  EXPECT_EQ(Simulate(kTwo, {{keep}}).status().message(), "the sequence ends before B_0");
}

TEST(Chain, PrintsDiscretizesAndNamesAWrongList) {
  EXPECT_EQ(kTwo.Discretized(4).ToString(),
            "(3, 7, 1, 1, 0, 1) (5, 11, 1, 2, 3, 0) (-, 13, 1, 2, -, 1)");
  Chain chain = kTwo;
  chain.ftmp.push_back(0);
  EXPECT_EQ(ValidateChain(chain).message(), "ftmp has 3 entries, but needs 2 since ftime has 2");
}

}  // namespace
}  // namespace meshplan

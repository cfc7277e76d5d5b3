#include "core/solver/pipeline.h"

#include <algorithm>
#include <bit>
#include <memory>
#include <random>
#include <vector>

#include "gtest/gtest.h"

namespace meshplan {
namespace {

// The sum of the heaviest runs of all rounds.
double RoundsLoad(const std::vector<double>& weights, const std::vector<int>& cuts, int meshes) {
  std::vector<double> runs(cuts.size() + 1);
  for (int i = 0; i < weights.size(); ++i) {
    runs[std::ranges::upper_bound(cuts, i) - cuts.begin()] += weights[i];
  }
  double sum = 0;
  for (auto first = runs.begin(); first != runs.end(); first += meshes) {
    sum += *std::max_element(first, first + meshes);
  }
  return sum;
}

double BestByBruteForce(const std::vector<double>& weights, int meshes, int interleave) {
  double best = kInfinity;
  for (unsigned mask = 0; mask < 1U << (weights.size() - 1); ++mask) {
    if (std::popcount(mask) + 1 != meshes * interleave) continue;
    std::vector<int> cuts;
    for (int i = 1; i < weights.size(); ++i) {
      if (mask >> (i - 1) & 1) cuts.push_back(i);
    }
    best = std::min(best, RoundsLoad(weights, cuts, meshes));
  }
  return best;
}

// A light embedding, layers of two unequal parts, and a head of any weight.
TEST(BalancedCuts, GiveAFasterMeshMore) {
  EXPECT_EQ(BalancedCuts(std::vector(24, 1.0), {3, 1, 2}, {0, 1, 2, 0, 1, 2}),
            (std::vector{6, 8, 12, 18, 20}));
  EXPECT_EQ(BalancedCuts(std::vector(24, 1.0), {3, 1, 2}, {0, 1, 2, 2, 1, 0}),
            (std::vector{6, 8, 12, 16, 18}));
}

TEST(BalancedCuts, AreNearlyThoseOfBruteForce) {
  std::mt19937 random(0);
  double sum = 0;
  constexpr int kCases = 60;
  for (int round = 0; round < kCases; ++round) {
    const int meshes = 2 + round % 3, interleave = 1 + round % 2;
    const double second = 1 + random() % 20 / 10.0;
    std::vector<double> weights = {0.1};
    for (int layer = 0; layer < 7; ++layer) weights.insert(weights.end(), {1, second});
    weights.push_back(0.5 + random() % 60 / 10.0);
    Route route;
    for (int run = 0; run < meshes * interleave; ++run) route.push_back(run % meshes);
    const std::vector<int> cuts = BalancedCuts(weights, std::vector(meshes, 1.0), route);
    ASSERT_EQ(cuts.size(), meshes * interleave - 1);
    ASSERT_EQ(std::ranges::adjacent_find(cuts, std::greater_equal()), cuts.end());
    const double ratio =
        RoundsLoad(weights, cuts, meshes) / BestByBruteForce(weights, meshes, interleave);
    EXPECT_LT(ratio, 1.1) << round;
    sum += ratio;
  }
  EXPECT_LT(sum / kCases, 1.01);
}

// Eight equal stages, each of which keeps 10 bytes, or 1 byte for half as much time again.
Problem EqualStages() {
  Subproblem stage{.graph = {.domains = {1, 1}, .scopes = {{kInput, kOutput}}}};
  const auto one = std::make_shared<const Table>(Table{1});
  stage.variants = {{{0, one, {.seconds = 2, .kept = 10}}}, {{0, one, {.seconds = 3, .kept = 1}}}};
  return {{stage}, std::vector<int>(8)};
}

TEST(PipelineSearch, RecomputesOnlyWhereMoreIsInFlight) {
  const PipelineSearch search(EqualStages(), 1, {2, 1}, {1, 1}, {0, 1}, {45, 45});
  const PipelineSearch::Result result = search.Fastest({45, 45}).value();
  EXPECT_EQ(search.cuts(), std::vector{4});
  EXPECT_EQ(result.peak_bytes, (std::vector<double>{2 * (10 + 10 + 1 + 1), 40}));
  EXPECT_EQ(result.seconds, 10);
  EXPECT_FALSE(search.Fastest({7, 45}));
}

// With room for it, the first mesh could keep everything too.
TEST(PipelineBound, CountsWhatEachMeshHasInFlight) {
  const Problem problem = EqualStages();
  const PipelineSearch search(problem, 1, {2, 1}, {1, 1}, {0, 1}, {45, 45});
  const Solution solution = search.Fastest({45, 45}).value().solution;
  const auto bound = [&](double room) {
    return PipelineBound(problem, 1, solution, search.cuts(), {0, 1}, {2, 1}, {room, 5});
  };
  EXPECT_EQ(bound(1), 10 + 8);
  EXPECT_EQ(bound(18), 9 + 8);
  EXPECT_EQ(bound(1000), 8 + 8);
}

}  // namespace
}  // namespace meshplan

#include "server/solve/search/solve.h"

#include "absl/time/clock.h"
#include "gtest/gtest.h"
#include "tests/server/solve/oracles.h"

namespace meshplan::strategies {
namespace {

// There is no deadline, so the search has to end by its own proof.
void ExpectOptimum(const Problem& problem, std::optional<Total> optimum, int threads) {
  const std::optional<Result> result = Solve(problem, {.threads = threads});
  ASSERT_EQ(result.has_value(), optimum.has_value());
  if (!result) return;
  EXPECT_EQ(Validate(problem, result->strategies), optimum);
  EXPECT_EQ(result->cost, optimum);
  EXPECT_EQ(result->lower_bound, optimum);
}

class SmallProblems : public testing::TestWithParam<Recipe> {};

TEST_P(SmallProblems, GetTheOptimumOfBruteForce) {
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = RandomProblem(GetParam(), seed);
    ExpectOptimum(problem, BruteForce(problem), 1 + seed % 2);
  }
}

INSTANTIATE_TEST_SUITE_P(
    Strategies, SmallProblems,
    testing::Values(Recipe{}, Recipe{.nodes = 0, .edges = 0}, Recipe{.edges = 0},
                    Recipe{.nodes = 9, .edges = 25, .ties = 0, .forbidden = 0},
                    Recipe{.max_cost = 2, .max_usage = 3}, Recipe{.ties = 0.7, .forbidden = 0.2},
                    Recipe{.least_cost = -50}, Recipe{.max_cost = int64_t{1} << 49},
                    Recipe{.max_cost = int64_t{1} << 62}, Recipe{.max_usage = int64_t{1} << 62}));

constexpr Recipe kMedium{.nodes = 40, .edges = 60, .ties = 0.1, .forbidden = 0};

TEST(Strategies, MediumProblemsGetTheOptimumOfHighs) {
  for (int seed = 0; seed < 10; ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = RandomProblem(kMedium, seed);
    const Strategies theirs = SolveWithHighs(problem, 600);
    if (!theirs.empty()) {
      ExpectOptimum(problem, Validate(problem, theirs), 2);
    } else if (const std::optional<Result> result = Solve(problem, {})) {
      EXPECT_GE(result->cost, kForbidden);
    }
  }
}

TEST(Strategies, AnyDeadlineGivesStrategiesThatFitAndABound) {
  const Problem problem =
      RandomProblem({.nodes = 400, .edges = 1200, .ties = 0, .forbidden = 0}, 1);
  Total least_cost = absl::Int128Max(), highest_bound = 0;
  for (int milliseconds : {-1, 1, 10, 200}) {
    const Options options{.deadline = absl::Now() + absl::Milliseconds(milliseconds), .threads = 3};
    const Result result = Solve(problem, options).value();
    EXPECT_EQ(Validate(problem, result.strategies), result.cost);
    least_cost = std::min(least_cost, result.cost);
    highest_bound = std::max(highest_bound, result.lower_bound);
  }
  EXPECT_LE(highest_bound, least_cost);
}

}  // namespace
}  // namespace meshplan::strategies

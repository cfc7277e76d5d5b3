#include "core/solver/search.h"

#include <memory>
#include <random>
#include <vector>

#include "core/solver/branching.h"
#include "gtest/gtest.h"
#include "tests/core/solver/brute_force.h"
#include "tests/core/solver/integer_program.h"

namespace meshplan {
namespace {

// A chain of `inner` variables between input and output, with an edge that closes it, and `chords`
// more at random.
Subproblem RandomSubproblem(int inputs, int outputs, int inner, int chords, std::mt19937& random) {
  Subproblem subproblem{.graph = {.domains = {inputs, outputs}, .scopes = {{kInput, kOutput}}}};
  CostGraph& graph = subproblem.graph;
  Variable last = kInput;
  for (Variable next = 2; next < 2 + inner; last = next++) {
    graph.domains.push_back(2);
    graph.scopes.push_back({last, next});
  }
  graph.scopes.push_back({last, kOutput});
  for (int i = 0; i < chords; ++i) {
    const Variable first = 2 + random() % (inner - 2);
    graph.scopes.push_back({first, static_cast<Variable>(first + 2 + random() % (inner - first))});
  }
  for (int variant = 0; variant < 2; ++variant) {
    std::vector<Term>& terms = subproblem.variants.emplace_back();
    for (int scope = 0; scope < graph.scopes.size(); ++scope) {
      for (auto field : Cost::kFields) {
        Table table(graph.TableSize(graph.scopes[scope]));
        for (float& entry : table) entry = random() % 30;
        terms.push_back({scope, std::make_shared<Table>(table)});
        terms.back().unit.*field = 1;
      }
    }
  }
  return subproblem;
}

Problem RandomProblem(int seed, int layers, int inner, int chords = 0) {
  std::mt19937 random(seed);
  Problem problem{
      {RandomSubproblem(1, 2, inner, chords, random), RandomSubproblem(2, 2, inner, chords, random),
       RandomSubproblem(2, 1, inner, chords, random)},
      std::vector<int>(layers + 2, 1)};
  problem.stages.front() = 0;
  problem.stages.back() = 2;
  return problem;
}

// Checks that the solution is one, and that it says the truth about itself.
void CheckSolution(const Solution& solution, double traffic_weight) {
  std::vector<Cost> costs;
  int input = 0;
  for (const Choice& choice : solution.choices) {
    EXPECT_EQ(choice.values[kInput], input);
    input = choice.values[kOutput];
    costs.push_back(choice.cost);
  }
  EXPECT_EQ(solution.seconds, Simulate(costs, traffic_weight).seconds);
  EXPECT_EQ(solution.peak_bytes, Simulate(costs, traffic_weight).peak_bytes);
}

// Beyond brute force: stages of 12 variables with random edges.
TEST(Search, EqualsHighsOnRandomGraphs) {
  for (int seed = 0; seed < 8; ++seed) {
    Problem problem = RandomProblem(seed, 1, 10, /*chords=*/4);
    const double least = Search(problem, 0.5).Smallest().peak_bytes;
    const double most = Search(problem, 0.5).Fastest(kNoBudget).solution->peak_bytes;
    for (const double budget : {kNoBudget, (least + 3 * most) / 4}) {
      const auto [solution, bound, price] = Search(problem, 0.5).Fastest(budget);
      const double optimum = SolveWithHighs(problem, 0.5, budget).value();
      EXPECT_NEAR(solution.value().seconds / optimum, 1, 1e-6) << seed << " " << budget;
      EXPECT_LE(bound / optimum, 1 + 1e-6) << seed << " " << budget;
    }
  }
}

TEST(Search, EqualsBruteForceAtEveryBudget) {
  for (int seed = 0; seed < 60; ++seed) {
    const Problem problem = RandomProblem(seed, seed % 3, 1 + seed % 2);
    const std::vector<Outcome> front = BruteForce(problem, 0.5);
    EXPECT_FALSE(Search(problem, 0.5).Fastest(front.front().peak_bytes - 1).solution) << seed;
    for (const auto& [seconds, budget] : front) {
      const auto [solution, bound, price] = Search(problem, 0.5).Fastest(budget);
      ASSERT_TRUE(solution) << seed;
      CheckSolution(*solution, 0.5);
      EXPECT_LE(solution->peak_bytes, budget) << seed;
      EXPECT_EQ(solution->seconds, seconds) << seed;
      EXPECT_EQ(bound, seconds) << seed;
    }
  }
}

TEST(Search, ThePricedBoundIsNeverAboveTheOptimum) {
  for (int seed = 0; seed < 20; ++seed) {
    const Problem problem = RandomProblem(seed, 2, 1);
    const std::vector<Elimination> eliminations = Eliminations(problem);
    PricedProblem::Kinds known;
    for (const auto& [seconds, budget] : BruteForce(problem, 1)) {
      for (Moment moment = 0; moment <= problem.stages.size(); ++moment) {
        for (double price : {0.0, 0.25, 4.0}) {
          const Prices prices = Prices::OnlyAt(moment, price);
          EXPECT_LE(PricedProblem(problem, eliminations, 1, prices, known).Bound(budget), seconds);
        }
      }
    }
  }
}

// A price alone gives all 200 equal layers the same variant.
TEST(Search, MixesEqualStages) {
  const auto one = std::make_shared<Table>(Table{1});
  const Subproblem layer{{.domains = {1, 1}, .scopes = {{kInput}}},
                         {{{0, one, {.seconds = 3, .kept = 10}}},
                          {{0, one, {.seconds = 4, .kept = 1, .working = 9}}}}};
  const Problem problem{{layer}, std::vector<int>(200, 0)};
  for (int recomputed : {0, 1, 77, 199}) {
    const auto [solution, bound, price] = Search(problem, 1).Fastest(2000 - 9 * recomputed);
    ASSERT_TRUE(solution);
    EXPECT_EQ(solution->seconds, 600 + recomputed);
    for (int stage = 0; stage < 200; ++stage) {
      EXPECT_EQ(solution->choices[stage].variant, stage < recomputed) << stage;
    }
  }
  EXPECT_EQ(Search(problem, 1).Smallest().peak_bytes, 209);
}

// One fixed choice for each variant, in a chain that is too large to prove.
Problem Variants(const std::vector<Cost>& costs, int stages) {
  const auto one = std::make_shared<Table>(Table{1});
  Subproblem layer{{.domains = {1, 1}, .scopes = {{kInput}}}};
  layer.graph.domains.resize(130, 2);
  for (const Cost& cost : costs) layer.variants.push_back({{0, one, cost}});
  return {{layer}, std::vector<int>(stages, 0)};
}

// The fastest way to free memory is small steps, which merging must not drop.
TEST(Search, FillsTheBudgetOfALongChainAtOnePrice) {
  const Problem problem = Variants({{.seconds = 30, .kept = 100},
                                    {.seconds = 31, .kept = 61},
                                    {.seconds = 36, .kept = 30},
                                    {.seconds = 49, .kept = 7}},
                                   600);
  const auto [solution, bound, price] = Search(problem, 1).Fastest(600 * 100 - 450 * 39);
  EXPECT_EQ(solution.value().seconds, 600 * 30 + 450);
  EXPECT_NEAR(price, 1.0 / 39, 1e-3);
}

// Prices alone would let a stage keep nine tenths of what it could.
TEST(Search, BoundsAShortChainByWholeVariants) {
  const Problem problem = Variants({{.seconds = 10, .kept = 100}, {.seconds = 20}}, 3);
  const Search::Result result = Search(problem, 1).Fastest(190);
  EXPECT_NEAR(result.bound, 41, 0.1);
  EXPECT_EQ(result.solution.value().seconds, 50);
  EXPECT_NEAR(Search(problem, 1).Bound(190, result.solution), 50, 1e-3);
}

TEST(BranchedBound, IsBetweenThatOfEachPriceAndTheOptimum) {
  for (int seed = 0; seed < 20; ++seed) {
    const Problem problem = RandomProblem(seed, 2, 1);
    const std::vector<Elimination> eliminations = Eliminations(problem);
    PricedProblem::Kinds known;
    std::vector<PricedProblem> priced;
    for (double price : {0.0, 0.25, 4.0})
      priced.emplace_back(problem, eliminations, 1, Prices::OnlyAt(seed % 5, price), known);
    for (const auto& [seconds, budget] : BruteForce(problem, 1)) {
      const double bound = BranchedBound(priced, budget);
      EXPECT_LE(bound, seconds) << seed;
      for (const PricedProblem& each : priced) EXPECT_GE(bound, each.Bound(budget)) << seed;
    }
  }
}

// Early stages have room to work in, but not once something else frees what they keep.
TEST(Search, TheLeanestWorksInNoMoreThanSomeStageMust) {
  const Problem problem = Variants(
      {{.seconds = 1, .kept = 10, .working = 50}, {.seconds = 2, .kept = 10, .working = 5}}, 20);
  EXPECT_EQ(Search(problem, 1).Fastest(205).solution.value().choices.front().variant, 0);
  for (const Choice& choice : Search(problem, 1).Leanest().choices) EXPECT_EQ(choice.variant, 1);
}

TEST(Search, FitsEveryBudgetFromTheSmallestUpInLongChains) {
  for (int seed = 0; seed < 5; ++seed) {
    const Problem problem = RandomProblem(seed, 40, 3);
    const double smallest = Search(problem, 1).Smallest().peak_bytes;
    for (double factor : {1.0, 1.02, 1.1, 1.3}) {
      const auto [solution, bound, price] = Search(problem, 1).Fastest(smallest * factor);
      ASSERT_TRUE(solution) << seed;
      CheckSolution(*solution, 1);
      EXPECT_LE(solution->peak_bytes, smallest * factor);
      EXPECT_LE(bound, solution->seconds);
    }
  }
}

}  // namespace
}  // namespace meshplan

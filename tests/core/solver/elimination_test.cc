#include "core/solver/primitives/elimination.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <set>
#include <vector>

#include "gtest/gtest.h"
#include "tests/core/solver/brute_force.h"

namespace meshplan {
namespace {

// Costs are small integers, so sums are exact and ties are common.
struct RandomProblem {
  explicit RandomProblem(int seed) {
    std::mt19937 random(seed);
    graph.domains.resize(2 + random() % 6);
    for (int& domain : graph.domains) domain = 1 + random() % 3;
    for (int count = random() % 20; count > 0; --count) {
      Scope scope(graph.domains.size());
      std::iota(scope.begin(), scope.end(), 0);
      std::ranges::shuffle(scope, random);
      scope.resize(std::min<size_t>(scope.size(), count % 7 == 0 ? 3 : 1 + (count % 4 != 0)));
      for (float& cost : tables.emplace_back(graph.TableSize(scope))) cost = random() % 20;
      graph.scopes.push_back(scope);
    }
    least.assign(graph.TableSize({kInput, kOutput}), 1e9);
    ForEachAssignment(graph.domains, [&](const Assignment& values) {
      float& entry = least[graph.Index({kInput, kOutput}, values)];
      entry = std::min(entry, Cost(values));
    });
  }

  float Cost(const Assignment& values) const {
    float sum = 0;
    for (size_t t = 0; t < tables.size(); ++t)
      sum += tables[t][graph.Index(graph.scopes[t], values)];
    return sum;
  }

  // The cost of the result's assignment for each input and output.
  Table Achieved(const Elimination::Result& result) const {
    Table costs;
    for (int input = 0; input < graph.domains[kInput]; ++input) {
      for (int output = 0; output < graph.domains[kOutput]; ++output) {
        costs.push_back(Cost(result.Best(input, output)));
      }
    }
    return costs;
  }

  CostGraph graph;
  std::vector<Table> tables;
  Table least;
};

TEST(Elimination, EqualsBruteForce) {
  for (int seed = 0; seed < 300; ++seed) {
    const RandomProblem problem(seed);
    const Elimination elimination(problem.graph);
    const Elimination::Result result = elimination.Solve(problem.tables);
    ASSERT_TRUE(elimination.exact());
    ASSERT_EQ(result.costs(), problem.least) << seed;
    ASSERT_EQ(problem.Achieved(result), problem.least) << seed;
  }
}

TEST(Elimination, BracketsTheOptimumWhenItMustFixVariables) {
  int inexact = 0;
  for (int seed = 0; seed < 300; ++seed) {
    const RandomProblem problem(seed);
    const Elimination elimination(problem.graph, /*max_table_size=*/1);
    const Elimination::Result result = elimination.Solve(problem.tables);
    inexact += !elimination.exact();
    ASSERT_EQ(problem.Achieved(result), result.costs()) << seed;
    ASSERT_TRUE(std::ranges::equal(result.bounds(), problem.least, std::less_equal())) << seed;
  }
  EXPECT_GT(inexact, 30);
}

TEST(Elimination, EnumeratesExactlyTheAssignmentsWithinTheSlack) {
  for (int seed = 0; seed < 100; ++seed) {
    const RandomProblem problem(seed);
    std::multiset<Assignment> expected, actual;
    ForEachAssignment(problem.graph.domains, [&](const Assignment& values) {
      if (values[kInput] + values[kOutput] == 0 && problem.Cost(values) <= problem.least[0] + 15) {
        expected.insert(values);
      }
    });
    const Elimination elimination(problem.graph);
    elimination.Solve(problem.tables).Enumerate(0, 0, 15, [&](const Assignment& values) {
      actual.insert(values);
      return true;
    });
    ASSERT_EQ(actual, expected) << seed;
  }
}

}  // namespace
}  // namespace meshplan

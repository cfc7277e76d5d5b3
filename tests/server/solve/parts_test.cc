// The solver never claims a bound above its best cost, which could hide a part that is wrong.

#include <algorithm>
#include <numeric>

#include "absl/functional/function_ref.h"
#include "gtest/gtest.h"
#include "server/solve/model/reduction.h"
#include "server/solve/search/candidate.h"
#include "server/solve/search/exhaustive.h"
#include "server/solve/search/neighborhood.h"
#include "server/solve/search/relaxation.h"
#include "tests/server/solve/oracles.h"

namespace meshplan::strategies {
namespace {

void ForEachAssignment(const Model& model, absl::FunctionRef<void(const Assignment&)> visit) {
  for (Assignment values(model.size());;) {
    visit(values);
    int v = 0;
    while (v < model.size() && ++values[v] == model.variables[v].size()) values[v++] = 0;
    if (v == model.size()) return;
  }
}

// Checks the reductions of problems whose optimum is below the ceiling, with that optimum.
void ForEachReduction(
    const Recipe& recipe,
    absl::FunctionRef<void(const Problem&, const Reduction&, Total offset, double optimum)> check) {
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = RandomProblem(recipe, seed);
    const std::optional<Total> optimum = BruteForce(problem);
    const ScaledModel scaled(problem, std::nullopt);
    if (!optimum || *optimum - scaled.offset >= Total(kCeiling)) continue;
    check(problem, Reduce(scaled.model, absl::InfiniteFuture()).value(), scaled.offset,
          static_cast<double>(*optimum - scaled.offset));
  }
}

constexpr Recipe kDense{.nodes = 8, .edges = 20, .ties = 0, .forbidden = 0};

TEST(Reduce, KeepsCostsMemoryAndAnOptimum) {
  ForEachReduction({}, [](const Problem& problem, const Reduction& reduction, Total offset,
                          double optimum) {
    double least = kInfinity;
    ForEachAssignment(reduction.model, [&](const Assignment& values) {
      const Candidate candidate(reduction.model, values);
      const std::optional<Total> cost = Validate(problem, reduction.substitution.Expand(values));
      ASSERT_EQ(candidate.fits(), cost.has_value());
      if (!cost || candidate.cost() >= kCeiling) return;
      EXPECT_EQ(offset + Total(candidate.cost()), cost);
      least = std::min(least, candidate.cost());
    });
    EXPECT_EQ(least, optimum);
  });
}

TEST(Relaxation, NeverBoundsAboveTheOptimum) {
  for (int64_t max_cost : {int64_t{100}, int64_t{1} << 45}) {
    Recipe recipe = kDense;
    recipe.max_cost = max_cost;
    ForEachReduction(recipe, [](const Problem&, const Reduction& reduction, Total, double optimum) {
      const Model& model = reduction.model;
      if (model.size() == 0) return;
      Relaxation relaxation(model);
      Prices prices = model.FirstPrices();
      PriceSteps steps;
      for (int sweep = 0; sweep < 30; ++sweep) {
        relaxation.SetPrices(prices);
        steps.Take(Candidate(model, relaxation.Sweep()).excess(), 0.3, prices);
        EXPECT_LE(relaxation.Bound(), optimum);
        EXPECT_LE(relaxation.Rest().Eliminate(model, optimum + sweep + 1).bound, optimum);
      }
    });
  }
}

TEST(Neighborhood, IsExactWhenWholeAndNeverWorseThanItsCenter) {
  Random random(0);
  ForEachReduction(kDense, [&](const Problem&, const Reduction& reduction, Total, double) {
    const Model& model = reduction.model;
    if (model.size() == 0) return;
    double least = kInfinity;
    ForEachAssignment(model,
                      [&](const Assignment& x) { least = std::min(least, model.CostOf(x)); });
    const Assignment center(model.size());
    const auto best = [&](double max_work) {
      const auto in_order = [&](Variable v) {
        std::vector<int> values(model.variables[v].size());
        std::iota(values.begin(), values.end(), 0);
        return values;
      };
      const Neighborhood::Shape shape{model.size(), 1, max_work, 0.5};
      return model.CostOf(Neighborhood(model, center, shape, in_order, random).Best(Prices()));
    };
    EXPECT_EQ(best(1e9), least);
    EXPECT_LE(best(8), model.CostOf(center));
  });
}

TEST(Candidate, MixesOnlyForTheBetterAndKeepsItsAccounts) {
  Random random(0);
  ForEachReduction({}, [&](const Problem& problem, const Reduction&, Total, double) {
    const Model model = ScaledModel(problem, std::nullopt).model;
    Candidate candidate(model, Assignment(model.size()));
    for (int step = 0; step < 20; ++step) {
      Assignment other;
      for (const Model::Choice& choice : model.variables) other.push_back(random() % choice.size());
      const Candidate before = candidate;
      candidate.Mix(other, Prices());
      EXPECT_LE(candidate.Rank(), before.Rank());
      EXPECT_EQ(candidate.cost(), model.CostOf(candidate.values()));
      EXPECT_EQ(candidate.fits(), Validate(problem, candidate.values()).has_value());
    }
  });
}

TEST(SearchExhaustively, FindsTheOptimumOrSaysThatItStopped) {
  ForEachReduction(kDense,
                   [](const Problem& problem, const Reduction&, Total offset, double optimum) {
                     Strategies best = LeastUsage(problem);
                     EXPECT_FALSE(SearchExhaustively(problem, 0, best));
                     EXPECT_TRUE(SearchExhaustively(problem, 1'000'000, best));
                     EXPECT_EQ(Validate(problem, best), offset + Total(optimum));
                   });
}

}  // namespace
}  // namespace meshplan::strategies

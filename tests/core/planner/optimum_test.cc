#include <string>
#include <vector>

#include "core/analysis/fake_runner.h"
#include "core/planner/space.h"
#include "core/solver/search.h"
#include "gtest/gtest.h"
#include "tests/core/sketch.h"
#include "tests/core/solver/brute_force.h"

namespace meshplan {
namespace {

// At every budget at which the best time changes, and just below the smallest.
void ExpectBruteForcesOptimum(const Sketch& s, std::string_view cluster, const Mesh& mesh) {
  const PlanOptions options{.cluster = *ParseCluster(cluster), .mesh = mesh};
  const auto runner = MakeFakeRunner(options.cluster.device.type);
  const Model model = *BuildModel(s.graph, *runner);
  const Problem problem = MakeSpace(model, *ResolvePins(options, model), options.optimizer,
                                    Timing(options.cluster, mesh), *runner)
                              ->problem;
  for (double traffic_weight : {kOverlapLoss, 1.0}) {
    const std::vector<Outcome> front = BruteForce(problem, traffic_weight);
    EXPECT_GT(front.size(), 1) << "memory must be worth time, or the budget is no test";
    EXPECT_FALSE(Search(problem, traffic_weight).Fastest(front[0].peak_bytes - 1).solution);
    for (const auto& [seconds, budget] : front) {
      const auto [solution, bound] = Search(problem, traffic_weight).Fastest(budget);
      ASSERT_TRUE(solution) << budget;
      EXPECT_LE(solution->peak_bytes, budget);
      EXPECT_NEAR(solution->seconds / seconds, 1, 1e-6) << budget;
      EXPECT_LE(bound / seconds, 1 + 1e-6) << budget;
    }
  }
}

Sketch Mlp(int64_t rows, int64_t width, int layers) {
  Sketch s;
  Value x = s.Op("linear", {s.Data({rows, width}), s.Weight({width, width})});
  for (int layer = 1; layer < layers; ++layer) {
    x = s.Op("linear", {s.Op("gelu", {x}), s.Weight({width, width})});
  }
  s.Op("mse_loss", {x, s.Data({rows, width})});
  return s;
}

TEST(Optimum, OfMlpsOnOneAxis) {
  ExpectBruteForcesOptimum(Mlp(4096, 1024, 4), "h100-80gb:1x4", {4});
  ExpectBruteForcesOptimum(Mlp(65536, 512, 3), "a100-80gb:2x1", {2});
  ExpectBruteForcesOptimum(Mlp(512, 256, 3), "cpu:1x2", {2});
}

TEST(Optimum, OfAnMlpOnTwoAxes) {
  ExpectBruteForcesOptimum(Mlp(8192, 2048, 2), "h100-80gb:2x2", {2, 2});
}

TEST(Optimum, OfAResidualBlockWithATiedHead) {
  Sketch s;
  const Value table = s.Weight({1000, 256});
  const Value x = s.Op("embedding", {table, s.Data({2048}, DType::kInt64)});
  const Value h = s.Op("tanh", {s.Op("linear", {x, s.Weight({256, 256}), s.Weight({256})})});
  const Value logits = s.Op("linear", {s.Op("add.Tensor", {x, h}), table});
  s.Op("cross_entropy_loss", {logits, s.Data({2048}, DType::kInt64)});
  ExpectBruteForcesOptimum(s, "cpu:1x2", {2});
}

TEST(Optimum, OfAttention) {
  Sketch s;
  const Value qkv = s.Op("linear", {s.Data({2, 1024, 64}), s.Weight({192, 64})});
  const Value q = s.Op("chunk", {qkv, 3, 2}, 3);
  const Value out = s.Op("scaled_dot_product_attention", {q, Value{q.id + 1}, Value{q.id + 2}});
  s.Op("mean", {s.Op("linear", {out, s.Weight({64, 64})})});
  ExpectBruteForcesOptimum(s, "h100-80gb:1x2", {2});
}

}  // namespace
}  // namespace meshplan

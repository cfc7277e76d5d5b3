#include <string>
#include <vector>

#include "core/cluster/parse.h"
#include "core/model/build.h"
#include "core/planner/space/space.h"
#include "core/solver/search.h"
#include "core/torch/fake_runner.h"
#include "gtest/gtest.h"
#include "tests/core/sketch.h"
#include "tests/core/solver/brute_force.h"
#include "tests/core/solver/integer_program.h"

namespace meshplan {
namespace {

Problem ProblemOf(const Sketch& s, std::string_view cluster, const Mesh& mesh) {
  const PlanOptions options{.cluster = *ParseCluster(cluster), .mesh = mesh};
  const auto runner = MakeFakeRunner(options.cluster.device.type);
  const Model model = *BuildModel(s.graph, *runner);
  return MakeSpace(model, *ResolvePins(options, model), options.optimizer,
                   Timing(options.cluster, mesh), *runner)
      ->problem;
}

// At every budget at which the best time changes, and just below the smallest.
void ExpectBruteForcesOptimum(const Sketch& s, std::string_view cluster, const Mesh& mesh) {
  const Problem problem = ProblemOf(s, cluster, mesh);
  for (double traffic_weight : {kOverlapLoss, 1.0}) {
    const std::vector<Outcome> front = BruteForce(problem, traffic_weight);
    EXPECT_GT(front.size(), 1) << "memory must be worth time, or the budget is no test";
    EXPECT_FALSE(Search(problem, traffic_weight).Fastest(front[0].peak_bytes - 1).solution);
    for (const auto& [seconds, budget] : front) {
      const auto [solution, bound, price] = Search(problem, traffic_weight).Fastest(budget);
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

// A layer of Llama-3 8B, with rotary embeddings left out, between an embedding and a loss.
Sketch TransformerBlock(int64_t batch) {
  constexpr int64_t kTokens = 4096, kWidth = 4096, kMlp = 14336, kHead = 128;
  Sketch s;
  const auto weight = [&](const Shape& shape) { return s.Weight(shape, DType::kBFloat16); };
  const auto norm = [&](Value x) { return s.Op("rms_norm", {x, Shape{kWidth}, weight({kWidth})}); };
  const auto linear = [&](Value x, int64_t out, int64_t in) {
    return s.Op("linear", {x, weight({out, in})});
  };
  const auto heads = [&](Value x, int64_t count) {
    return s.Op(
        "transpose.int",
        {s.Op("view", {linear(x, count * kHead, kWidth), Shape{batch, kTokens, count, kHead}}), 1,
         2});
  };
  Value x = s.Op("embedding", {weight({1024, kWidth}), s.Data({batch, kTokens}, DType::kInt64)});
  Value h = norm(x);
  h = s.Op("scaled_dot_product_attention",
           {heads(h, 32), heads(h, 8), heads(h, 8), {"is_causal", true}, {"enable_gqa", true}});
  h = s.Op("reshape", {s.Op("transpose.int", {h, 1, 2}), Shape{batch, kTokens, kWidth}});
  x = s.Op("add.Tensor", {x, linear(h, kWidth, kWidth)});
  h = norm(x);
  h = s.Op("mul.Tensor", {s.Op("silu", {linear(h, kMlp, kWidth)}), linear(h, kMlp, kWidth)});
  s.Op("mean", {s.Op("add.Tensor", {x, linear(h, kWidth, kMlp)})});
  return s;
}

TEST(Optimum, OfATransformerBlockIsThatOfHighs) {
  const auto expect_optimum = [](const Problem& problem, double budget) {
    const auto [solution, bound, price] = Search(problem, 1).Fastest(budget);
    const double optimum = SolveWithHighs(problem, 1, budget).value();
    EXPECT_NEAR(solution.value().seconds / optimum, 1, 1e-5) << budget;
    EXPECT_LE(bound / optimum, 1 + 1e-5) << budget;
    return solution->peak_bytes;
  };
  expect_optimum(ProblemOf(TransformerBlock(4), "h100-80gb:4x8", {4, 8}), kNoBudget);
  const Problem problem = ProblemOf(TransformerBlock(8), "h100-80gb:1x8", {8});
  const double most = expect_optimum(problem, kNoBudget),
               least = Search(problem, 1).Smallest().peak_bytes;
  for (const double share : {0.2, 0.5, 0.9})
    expect_optimum(problem, least + share * (most - least));
}

}  // namespace
}  // namespace meshplan

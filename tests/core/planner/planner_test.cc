#include "core/planner/planner.h"

#include <string>
#include <utility>
#include <vector>

#include "core/cluster/parse.h"
#include "core/plan/infeasible.h"
#include "core/torch/fake_runner.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/core/planner/residual.h"
#include "tests/core/sketch.h"

namespace meshplan {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;

absl::StatusOr<Plan> PlanOn(const Graph& graph, std::string_view cluster,
                            PlanOptions options = {}) {
  options.cluster = *ParseCluster(cluster);
  return MakePlan(graph, options, *MakeFakeRunner(options.cluster.device.type));
}

std::string PinError(Pin pin, Mesh mesh = {2, 2}) {
  return std::string(
      PlanOn(Residual(2), "cpu:1x4", {.mesh = std::move(mesh), .pins = {std::move(pin)}})
          .status()
          .message());
}

TEST(Planner, KeepsEveryBudgetFromTheSmallestUp) {
  const Graph graph = Residual(8);
  for (const char* cluster : {"cpu:1x1", "cpu:1x4", "h100-80gb:2x2"}) {
    const int64_t most = PlanOn(graph, cluster)->peak.total();
    const int64_t least = *MinMemoryBudget(PlanOn(graph, cluster, {.memory_budget = 1}).status());
    EXPECT_LT(least, most);
    EXPECT_EQ(MinMemoryBudget(PlanOn(graph, cluster, {.memory_budget = least - 1}).status()),
              least);
    double seconds = 1e9;
    for (int step = 0; step <= 6; ++step) {
      const int64_t budget = least + (most - least) * step / 6;
      const absl::StatusOr<Plan> plan = PlanOn(graph, cluster, {.memory_budget = budget});
      ASSERT_TRUE(plan.ok()) << plan.status();
      EXPECT_LE(plan->peak.total(), budget);
      EXPECT_LE(plan->step.total(), seconds * 1.01) << cluster << " at " << budget;
      seconds = plan->step.total();
    }
  }
}

// Logits that are not saved cost nothing in a sum of saved bytes, even if every device has them
// all.
TEST(Planner, TheSmallestBudgetIsNoLargerThanThatOfAnExpertsLayout) {
  Sketch s;
  const Value x = s.Op("embedding", {s.Weight({32000, 512}), s.Data({65536}, DType::kInt64)});
  const Value h = s.Op("linear", {s.Op("gelu", {x}), s.Weight({512, 512})});
  const Value logits = s.Op("mul.Scalar", {s.Op("linear", {h, s.Weight({32000, 512})}), 2});
  s.Op("cross_entropy_loss", {logits, s.Data({65536}, DType::kInt64)});
  const PlanOptions fsdp{.mesh = {16}, .pins = {{"*", "RR", /*sharded=*/true, KeepMode::kInput}}};
  EXPECT_LE(*MinMemoryBudget(PlanOn(s.graph, "h100-80gb:2x8", {.memory_budget = 1}).status()),
            PlanOn(s.graph, "h100-80gb:2x8", fsdp)->peak.total());
}

TEST(Planner, FoldsEqualLayersAndSharesTheirGraph) {
  const Plan plan =
      *PlanOn(Residual(12), "cpu:1x1", {.pins = {{"layers.1*", "", {}, KeepMode::kInput}}});
  EXPECT_THAT(plan.blocks,
              ElementsAre(Field(&Block::name, "stem"),
                          AllOf(Field(&Block::name, "layers.{0,2-9}"), Field(&Block::count, 9)),
                          AllOf(Field(&Block::name, "layers.{1,10-11}"),
                                Field(&Block::keep, KeepMode::kInput)),
                          Field(&Block::name, "head")));
  EXPECT_EQ(plan.program.graphs.size(), 4);  // With the prologue.
  EXPECT_GT(plan.step.recompute_seconds, 0);
}

TEST(Planner, PinnedTensorParallelismReducesOnceInEachDirection) {
  const Plan plan = *PlanOn(Residual(4, 1023), "cpu:1x2",
                            {.mesh = {2}, .pins = {{"*.up.weight", "S0R"}, {"*.down", "RS0"}}});
  const Block& layers = plan.blocks[1];
  EXPECT_EQ(layers.parameters[0].sharding_spec, "S0R");
  EXPECT_EQ(layers.parameters[1].sharding_spec, "RS0");
  int volume = 0;  // An all-reduce is a reduce-scatter and an all-gather.
  for (const auto& [kind, axis, count] : layers.collectives) {
    volume += count * (kind == CollectiveKind::kAllReduce ? 2 : 1);
  }
  EXPECT_EQ(volume, 4);
}

TEST(Planner, LeavesAxesOfOneDeviceAlone) {
  const Plan plan = *PlanOn(Residual(2), "cpu:1x8", {.mesh = {1, 8}});
  for (const Graph& graph : plan.program.graphs) {
    for (const Node& node : graph.nodes)
      EXPECT_TRUE(!node.collective || node.collective->axes == Axes{1});
  }
  EXPECT_TRUE(PlanOn(Residual(2), "cpu:1x1", {.mesh = {1, 1}})->program.groups.empty());
}

TEST(Planner, ShardsWhatNoAxisDivides) {
  const PlanOptions options{.mesh = {7}, .pins = {{"*", "", /*sharded=*/true}}};
  const Plan plan = *PlanOn(Residual(1, 1000, 100), "cpu:1x7", options);
  // The largest shards: 15 of 100 rows, 58 of 400, and 2 of 8.
  EXPECT_EQ(plan.peak.parameter_bytes, 4 * (15 * 8 + 58 * 100 + 15 * 400 + 2 * 100));
}

TEST(Planner, WarnsOfAnOpWithoutARule) {
  Sketch s;
  const Value h =
      s.Op("kron", {s.Op("linear", {s.Data({64, 8}), s.Weight({8, 8})}), s.Data({1, 1})});
  s.Op("sum", {s.Op("linear", {h, s.Weight({8, 8})})});
  EXPECT_THAT(PlanOn(s.graph, "cpu:1x2")->warnings,
              ElementsAre(AllOf(HasSubstr("aten.kron"), HasSubstr("\"n1\""))));
}

TEST(Planner, NamesThePinThatIsWrong) {
  EXPECT_THAT(PinError({"layers.0.u", "S0R"}), HasSubstr("matches no parameter"));
  EXPECT_THAT(PinError({"up", "", {}, KeepMode::kAll}), HasSubstr("matches no module"));
  EXPECT_THAT(PinError({"stem"}), HasSubstr("fixes nothing"));
  EXPECT_THAT(PinError({"stem", "S0R"}, {}), HasSubstr("needs a given mesh"));
  EXPECT_THAT(PinError({"stem", "S2R"}), HasSubstr("axis 2"));
  EXPECT_THAT(PinError({"stem", "SR"}), HasSubstr("as in S1R"));
  EXPECT_THAT(PinError({"stem", "S0"}), AllOf(HasSubstr("pins[0]"), HasSubstr("stem.weight")));
  EXPECT_THAT(PinError({"stem", "S01R"}), HasSubstr("cannot hold"));
  const PlanOptions tight{.memory_budget = 1000, .pins = {{"head.weight", "", false}}};
  EXPECT_THAT(PlanOn(Residual(2), "cpu:1x4", tight).status().message(), HasSubstr("head.weight"));
}

TEST(Planner, StopsAtItsTimeLimit) {
  EXPECT_EQ(PlanOn(Residual(2), "cpu:1x4", {.time_limit = absl::ZeroDuration()}).status().code(),
            absl::StatusCode::kDeadlineExceeded);
}

}  // namespace
}  // namespace meshplan

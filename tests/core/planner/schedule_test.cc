#include <gtest/gtest.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "core/lowering/schedules.h"
#include "core/planner/cost/schedule_time.h"
#include "core/planner/space/arrangements.h"

namespace meshplan {
namespace {

Schedule ScheduleOf(std::string_view name, const PipelineShape& shape) {
  Schedule schedule = {shape.micro_batches, shape.meshes, {}, {}};
  for (int mesh = 0; mesh < shape.meshes; ++mesh) {
    schedule.actions.push_back(ActionsOf(**FindSchedule(name), shape, mesh));
  }
  return schedule;
}

std::vector<PipelineShape> Shapes() {
  std::vector<PipelineShape> shapes = {{1, 1, 1}, {1, 1, 2}, {1, 1, 50}};
  for (int meshes = 2; meshes <= 6; ++meshes) {
    for (int each = 1; each <= 4; ++each) {
      for (int rounds : {1, 2, 3, 11}) shapes.push_back({meshes, meshes * each, rounds * meshes});
    }
  }
  return shapes;
}

auto Fields(const Actions& actions) {
  std::vector<std::tuple<int, int, int, bool>> fields;
  for (const Action& each : actions) {
    fields.emplace_back(each.kind, each.stage, each.micro_batch, each.is_last);
  }
  return fields;
}

// Narayanan et al. 2021: the bubble is one forward and backward of a stage for each other mesh.
TEST(ScheduleTest, EqualStagesTakeAsLongAsThePapersFormulaSays) {
  for (const PipelineShape& shape : Shapes()) {
    const std::vector<PassSeconds> stages(shape.stages, {1, 2});
    EXPECT_EQ(ScheduleSeconds(ScheduleOf("1F1B", shape), stages),
              3 * (shape.stages / shape.meshes * shape.micro_batches + shape.meshes - 1));
  }
}

// It runs a forward while its first micro-batch is still on the way, so it waits for less than a
// whole pass through the other stages.
TEST(ScheduleTest, ASlowFirstStageHidesPartOfTheBubble) {
  const std::vector<PassSeconds> stages = {{2, 4}, {1, 2}};
  EXPECT_EQ(ScheduleSeconds(ScheduleOf("1F1B", {2, 2, 8}), stages), 8 * 6 + 1);
}

// A flow shop of equal jobs: one passes through all stages, and the others follow at the pace of
// the slowest. GPipe does that forward, and then backward.
TEST(ScheduleTest, GPipeTakesAsLongAsTwoFlowShops) {
  const std::vector<PassSeconds> stages = {{2, 3}, {5, 4}, {1, 9}};
  EXPECT_EQ(ScheduleSeconds(ScheduleOf("GPipe", {3, 3, 20}), stages), 8 + 19 * 5 + 16 + 19 * 9);
}

TEST(ScheduleTest, GPipeHasNoSteadyStateToLeaveOut) {
  EXPECT_EQ(MostInFlight(Shortened(ActionsOf(**FindSchedule("GPipe"), {3, 3, 20}, 1))), 20);
  EXPECT_EQ(InFlight(**FindSchedule("GPipe"), {{}, 3, 1, 20}, 1), 20);
}

TEST(ScheduleTest, AShortenedListIsThatOfFewerMicroBatches) {
  for (const PipelineShape& shape : Shapes()) {
    for (int mesh = 0; mesh < shape.meshes; ++mesh) {
      const Actions whole = ActionsOf(DefaultSchedule(), shape, mesh), fewer = Shortened(whole);
      const int count = std::ranges::max(fewer, {}, &Action::micro_batch).micro_batch + 1;
      EXPECT_LE(count, 6 * shape.meshes);
      EXPECT_EQ(Fields(fewer),
                Fields(ActionsOf(DefaultSchedule(), {shape.meshes, shape.stages, count}, mesh)));
      EXPECT_EQ(MostInFlight(fewer), MostInFlight(whole));
    }
  }
}

TEST(ScheduleTest, TheSearchKnowsHowManyMicroBatchesAreInFlight) {
  for (const auto& [meshes, stages, count] : Shapes()) {
    for (int mesh = 0; mesh < meshes; ++mesh) {
      EXPECT_DOUBLE_EQ(
          InFlight(DefaultSchedule(), {{}, meshes, stages / meshes, count}, mesh) * stages / meshes,
          MostInFlight(ActionsOf(DefaultSchedule(), {meshes, stages, count}, mesh)));
    }
  }
}

}  // namespace
}  // namespace meshplan

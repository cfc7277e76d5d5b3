#include <gtest/gtest.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "core/planner/cost/step_time.h"
#include "core/planner/space/arrangements.h"
#include "core/program/schedules.h"

namespace meshplan {
namespace {

Schedule ScheduleOf(std::string_view name, const PipelineShape& shape) {
  Schedule schedule = {shape.micro_batches, shape.meshes, {}, {}};
  schedule.folds = (*FindSchedule(name))->folds;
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

struct StageSeconds {
  double forward = 0, inputs = 0, weights = 0;  // The last two make up backward.
  double host = 0, reduce = 0;                  // Of each pass, and of the step's last reduction.
};

TimeByKind TimeOf(std::string_view name, const PipelineShape& shape,
                  const std::vector<StageSeconds>& stages, double send_seconds = 0) {
  const Schedule schedule = ScheduleOf(name, shape);
  TimedActions timed{.prologues = std::vector<TimedAction>(shape.meshes),
                     .updates = std::vector<TimedAction>(shape.meshes),
                     .send_seconds = std::vector(shape.stages, send_seconds)};
  for (const Actions& actions : schedule.actions) {
    const bool splits = std::ranges::count(actions, Action::kBackwardWeights, &Action::kind) > 0;
    for (const Action& action : actions) {
      const StageSeconds& own = stages[action.stage];
      TimedSpan span{.host_seconds = action.is_pass() ? own.host : 0};
      double& seconds = span.device.compute_seconds;
      if (action.kind == Action::kForward) seconds = own.forward;
      if (action.kind == Action::kBackward) seconds = own.inputs + (splits ? 0 : own.weights);
      if (action.kind == Action::kBackwardWeights) seconds = own.weights;
      if (action.reduces) span.device.parameter_traffic_seconds = own.reduce;
      const auto [found, is_new] = timed.actions.try_emplace(TimedActions::KeyOf(action));
      if (is_new) found->second.Add(span);
    }
  }
  return TimeStep(schedule, timed).by_kind;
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
    const std::vector<StageSeconds> stages(shape.stages, {1, 2});
    EXPECT_EQ(TimeOf("1F1B", shape, stages).total(),
              3 * (shape.stages / shape.meshes * shape.micro_batches + shape.meshes - 1));
  }
}

// Qi et al. 2023, table 2: for each other mesh, the bubble is forward plus inputs less weights.
TEST(ScheduleTest, ZeroBubbleTakesAsLongAsItsPapersFormulaSays) {
  for (const PipelineShape& shape : Shapes()) {
    const std::vector<StageSeconds> stages(shape.stages, {5, 6, 4});
    const TimeByKind time = TimeOf("ZeroBubble", shape, stages);
    if (shape.stages == shape.meshes) {
      EXPECT_EQ(time.total(), 15 * shape.micro_batches + 7 * (shape.meshes - 1));
    } else {
      EXPECT_LT(time.total(), TimeOf("1F1B", shape, stages).total());
    }
  }
}

// Qi et al. 2024: no mesh waits once it has started, and none holds more than 1F1B's first.
TEST(ScheduleTest, TheVShapeHasNoBubble) {
  for (int meshes = 2; meshes <= 8; ++meshes) {
    for (int rounds : {2, 3, 11}) {
      const PipelineShape shape = {meshes, 2 * meshes, rounds * meshes};
      const std::vector<StageSeconds> stages(shape.stages, {1, 1, 1});
      EXPECT_EQ(TimeOf("ZeroBubbleV", shape, stages).total(), 6 * shape.micro_batches + meshes - 1);
      for (const Actions& actions : ScheduleOf("ZeroBubbleV", shape).actions) {
        EXPECT_LE(MostInFlight(actions), shape.stages);
        EXPECT_EQ(MostInFlight(Shortened(actions)), MostInFlight(actions));
      }
    }
  }
}

TEST(ScheduleTest, TheMeshesReduceSideBySide) {
  const std::vector<StageSeconds> stages(8, {.forward = 1, .inputs = 2, .reduce = 10});
  EXPECT_EQ(TimeOf("1F1B", {8, 8, 16}, stages).total(), 3 * (16 + 7) + 10);
}

// Each mesh sends 256 times.
TEST(ScheduleTest, InterleavedStagesHideMostOfTheirSends) {
  const std::vector<StageSeconds> stages(32, {1, 2});
  EXPECT_LT(TimeOf("1F1B", {8, 32, 32}, stages, 0.05).total(), 3 * (4 * 32 + 7) + 64 * 0.05);
}

// It queues its passes while it waits for the others.
TEST(ScheduleTest, ASlowHostCatchesUpInTheBubble) {
  const std::vector<StageSeconds> stages = {{10, 10}, {.forward = 1, .inputs = 1, .host = 2}};
  EXPECT_EQ(TimeOf("1F1B", {2, 2, 2}, stages).total(), 40);
  EXPECT_EQ(TimeOf("1F1B", {1, 1, 2}, {stages[1]}).launch_seconds, 4);
}

// It runs a forward while its first micro-batch is still on the way, so it waits for less than a
// whole pass through the other stages.
TEST(ScheduleTest, ASlowFirstStageHidesPartOfTheBubble) {
  const std::vector<StageSeconds> stages = {{2, 4}, {1, 2}};
  EXPECT_EQ(TimeOf("1F1B", {2, 2, 8}, stages).total(), 8 * 6 + 1);
}

// A flow shop of equal jobs: one passes through all stages, and the others follow at the pace of
// the slowest. GPipe does that forward, and then backward.
TEST(ScheduleTest, GPipeTakesAsLongAsTwoFlowShops) {
  const std::vector<StageSeconds> stages = {{2, 3}, {5, 4}, {1, 9}};
  EXPECT_EQ(TimeOf("GPipe", {3, 3, 20}, stages).total(), 8 + 19 * 5 + 16 + 19 * 9);
}

TEST(ScheduleTest, GPipeHasNoSteadyStateToLeaveOut) {
  EXPECT_EQ(MostInFlight(Shortened(ActionsOf(**FindSchedule("GPipe"), {3, 3, 20}, 1))), 20);
  EXPECT_EQ(InFlight(**FindSchedule("GPipe"), {{}, 3, 1, 20}, 1), 20);
}

TEST(ScheduleTest, AShortenedListIsThatOfFewerMicroBatches) {
  for (std::string_view name : {"1F1B", "ZeroBubble"}) {
    const PipelineSchedule& schedule = **FindSchedule(name);
    for (const PipelineShape& shape : Shapes()) {
      for (int mesh = 0; mesh < shape.meshes; ++mesh) {
        const Actions whole = ActionsOf(schedule, shape, mesh), fewer = Shortened(whole);
        const int count = std::ranges::max(fewer, {}, &Action::micro_batch).micro_batch + 1;
        EXPECT_LE(count, 6 * shape.meshes);
        EXPECT_EQ(Fields(fewer),
                  Fields(ActionsOf(schedule, {shape.meshes, shape.stages, count}, mesh)));
        EXPECT_EQ(MostInFlight(fewer), MostInFlight(whole));
      }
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

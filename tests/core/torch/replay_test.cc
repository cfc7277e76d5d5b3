#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <optional>
#include <string>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "core/program/schedules.h"
#include "core/torch/fake_runner.h"
#include "tests/core/sketch.h"

namespace meshplan {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using enum CollectiveKind;

constexpr int64_t kLayers = 4;
constexpr int64_t kWidth = 64;
constexpr int64_t kWeightBytes = kWidth * kWidth * 4;

auto IsTransfer(CollectiveKind kind, int64_t bytes) {
  return FieldsAre(kind, Axes{1}, bytes, testing::_, std::nullopt, std::nullopt);
}

Replay ReplayOf(const Program& program, Optimizer optimizer = OptimizerNamed("none"),
                DeviceType device = DeviceType::kCpu) {
  absl::StatusOr<Replay> replay = MakeFakeRunner(device)->ReplayProgram(program, optimizer);
  CHECK_OK(replay);
  return *std::move(replay);
}

int Matmuls(const Work& work) {
  return std::ranges::count(work.kernels, Kernel::kMatmul, &Kernel::kind);
}

Value Layer(Sketch& s, Value x, Value weight) {
  return s.Op("sin", {s.Op("cos", {s.Op("mm", {x, weight})})});
}

// Layers that each have one weight, and then a sum.
Program Chain(int64_t rows, const std::optional<std::vector<NodeId>>& keep = {}) {
  Sketch layer, sum;
  const Value x = layer.Data({});
  Layer(layer, x, layer.Data({}));
  sum.Op("sum", {sum.Data({})});
  Program program = {.mesh = {1},
                     .inputs = {{"h0", {.type = {DType::kFloat32, {rows, kWidth}}}}},
                     .graphs = {Graph(), layer.graph, sum.graph},
                     .loss = "loss"};
  for (int i = 0; i < kLayers; ++i) {
    const std::string weight = absl::StrCat("w", i);
    program.parameters.push_back(
        {weight, {.type = {DType::kFloat32, {kWidth, kWidth}}, .requires_grad = true}, {{}}});
    program.segments.push_back({1,
                                {absl::StrCat("h", i), weight},
                                {absl::StrCat("h", i + 1)},
                                {},
                                keep.value_or(std::vector<NodeId>())});
    if (keep) program.regions.push_back({i, i + 1});
  }
  program.segments.push_back({2, {absl::StrCat("h", kLayers)}, {"loss"}});
  program.stages = {{.end = kLayers + 1}};
  return program;
}

// Each weight is a group, and activations are negligible.
Program GroupedChain(int devices, const Storage& storage) {
  Program program = Chain(1);
  program.mesh = {devices};
  for (int i = 0; i < kLayers; ++i) {
    program.parameters[i].placement = {{AxisPlacement::kBroadcast}};
    program.groups.push_back({{i}, storage});
    program.segments[i].groups = {i};
  }
  return program;
}

TEST(ReplayTest, APlainProgramPeaksLikeItsGraph) {
  Sketch whole;
  Value x = whole.Data({512, kWidth});
  for (int i = 0; i < kLayers; ++i) x = Layer(whole, x, whole.Weight({kWidth, kWidth}));
  whole.Op("sum", {x});
  const Replay replay = ReplayOf(Chain(512));
  EXPECT_EQ(replay.peak.total(),
            MakeFakeRunner(DeviceType::kCpu)->TraceGraph(whole.graph)->peak_bytes);
  EXPECT_EQ(replay.peak.parameter_bytes, kLayers * kWeightBytes);
  EXPECT_EQ(replay.peak.input_bytes, 512 * kWidth * 4);
  EXPECT_EQ(Matmuls(replay.segments[0].backward), 1);
  EXPECT_EQ(Matmuls(replay.segments[1].backward), 2);
  EXPECT_THAT(replay.segments[1].recompute.kernels, IsEmpty());
}

TEST(ReplayTest, ACheckpointTradesMemoryForRecomputation) {
  constexpr int64_t kRows = 4096, kBytes = kRows * kWidth * 4;
  const Replay plain = ReplayOf(Chain(kRows));
  const Replay selective = ReplayOf(Chain(kRows, std::vector{0}));
  const Replay full = ReplayOf(Chain(kRows, std::vector<NodeId>()));
  // An earlier layer holds its output, and what it has saved or kept inside.
  EXPECT_EQ((plain.peak.total() - full.peak.total()) / kBytes, 2 * (kLayers - 1));
  EXPECT_EQ((selective.peak.total() - full.peak.total()) / kBytes, kLayers - 1);
  // Recomputation stops before the sine, whose input is the last tensor saved.
  EXPECT_EQ(full.segments[1].recompute.kernels.size(), 2);
  EXPECT_EQ(Matmuls(full.segments[1].recompute), 1);
  EXPECT_EQ(selective.segments[1].recompute.kernels.size(), 1);
  EXPECT_EQ(Matmuls(selective.segments[1].recompute), 0);
  EXPECT_EQ(full.segments[1].backward.kernels.size(), plain.segments[1].backward.kernels.size());
}

TEST(ReplayTest, OnlyParametersWithGradientsHaveOptimizerState) {
  Program program = Chain(1);
  program.parameters.push_back(program.parameters[0]);
  program.parameters.back().name = "unused";
  program.parameters[1].input.requires_grad = false;

  const MemoryByKind loop = ReplayOf(program, OptimizerNamed("adamw")).peak;
  EXPECT_EQ(loop.parameter_bytes, 5 * kWeightBytes);
  EXPECT_EQ(loop.gradient_bytes, 3 * kWeightBytes);
  EXPECT_EQ(loop.optimizer_bytes, 3 * (2 * kWeightBytes + 4) + 3 * kWeightBytes);
  EXPECT_EQ(ReplayOf(Chain(1), OptimizerNamed("adamw"), DeviceType::kCuda).peak.optimizer_bytes,
            3 * kWeightBytes * kLayers);
  EXPECT_EQ(ReplayOf(program, OptimizerNamed("sgd")).peak.optimizer_bytes, 0);
}

TEST(ReplayTest, GroupsHoldWhatFsdpDoes) {
  // In the second layer's backward: its weight, the first's on its way, and the third's gradient.
  const MemoryByKind sharded = ReplayOf(GroupedChain(4, {.shard_axes = {0}})).peak;
  EXPECT_EQ(sharded.parameter_bytes, kLayers * kWeightBytes / 4);
  EXPECT_EQ(sharded.gathered_bytes, 3 * kWeightBytes);
  EXPECT_EQ(sharded.gradient_bytes, 2 * kWeightBytes / 4);

  // At the end of forward: all weights, and the outputs of two all-gathers.
  const MemoryByKind held =
      ReplayOf(GroupedChain(4, {.shard_axes = {0}, .gather = Gather::kPerMicroBatch})).peak;
  EXPECT_EQ(held.gathered_bytes, (kLayers + 2) * kWeightBytes);

  const MemoryByKind replicated = ReplayOf(GroupedChain(4, {.replicate_axes = {0}})).peak;
  EXPECT_EQ(replicated.parameter_bytes, kLayers * kWeightBytes);

  const MemoryByKind uneven = ReplayOf(GroupedChain(5, {.shard_axes = {0}})).peak;
  EXPECT_EQ(uneven.parameter_bytes, kWidth * 4 * 13 * kLayers);
}

TEST(ReplayTest, MixedPrecisionGathersTheSmallerDtype) {
  Program program = GroupedChain(4, {.shard_axes = {0}, .gather = Gather::kPerMicroBatch});
  program.inputs[0].input.type.dtype = DType::kBFloat16;
  for (ParameterGroup& group : program.groups) group.compute_dtype = DType::kBFloat16;
  const Replay replay = ReplayOf(program);
  EXPECT_EQ(replay.segments[kLayers - 1].forward_peak.gathered_bytes,
            (kLayers + 2) * kWeightBytes / 2);
  EXPECT_EQ(replay.update_peak.parameter_bytes, kLayers * kWeightBytes / 4);
  EXPECT_EQ(replay.update_peak.gradient_bytes, kLayers * kWeightBytes / 4);
}

TEST(ReplayTest, GradientsWaitWholeUnlessEachMicroBatchReduces) {
  for (bool reduces_each : {false, true}) {
    Program program = GroupedChain(4, {.shard_axes = {0}, .reduces_each = reduces_each});
    program.schedule = {1000, 1, {}, {ActionsOf(DefaultSchedule(), {1, 1, 1000}, 0)}};
    EXPECT_EQ(ReplayOf(program).segments[0].forward_peak.gradient_bytes,
              kLayers * kWeightBytes / (reduces_each ? 4 : 1));
  }
}

TEST(ReplayTest, AMeshHoldsItsMicroBatchesInFlight) {
  constexpr int64_t kRows = 4096, kBytes = kRows * kWidth * 4;
  const auto pipeline = [&](int meshes, int micro_batches) {
    Program program = Chain(kRows * micro_batches);
    program.schedule = {micro_batches, meshes, {{"h0", RowSplit()}}, {}};
    for (int mesh = 0; mesh < meshes; ++mesh) {
      program.schedule.actions.push_back(
          ActionsOf(DefaultSchedule(), {meshes, 4, micro_batches}, mesh));
    }
    program.stages = {{0, 1}, {1, 2}, {2, 3}, {3, kLayers + 1}};
    return ReplayOf(program);
  };
  // A layer saves its input and two more tensors. Its output leaves, but is live at the peak.
  const auto tensors = [&](const Replay& replay, int segment) {
    return replay.segments[segment].forward_peak.activation_bytes / kBytes;
  };
  for (int micro_batches : {4, 128}) {
    const Replay replay = pipeline(4, micro_batches);
    EXPECT_EQ(tensors(replay, 1), 3 * 3 + 1);
    EXPECT_EQ(tensors(replay, 2), 2 * 3 + 1);
    EXPECT_EQ(replay.mesh_peaks[2].parameter_bytes, kWeightBytes);
    EXPECT_EQ(replay.segments[1].forward.kernels.size(), 3);
  }
  // Three passes are in flight on the second mesh, the next one's input has arrived, and the
  // last one's output is still being sent.
  const Replay interleaved = pipeline(2, 128);
  EXPECT_EQ(tensors(interleaved, 1), 3 * 3 + 1 + 2);
  EXPECT_EQ(interleaved.mesh_peaks[1].parameter_bytes, 2 * kWeightBytes);
}

TEST(ReplayTest, CollectivesSendInEachPass) {
  struct Case {
    CollectiveKind forward, backward;
    int64_t columns;  // Of the result, from 8 rows of 64.
    int64_t bytes;
  };
  for (const Case& c :
       {Case{kAllReduce, kAllReduce, 64, 2048}, Case{kAllToAll, kAllToAll, 16, 2048},
        Case{kAllGather, kReduceScatter, 64, 8192}, Case{kReduceScatter, kAllGather, 16, 2048},
        Case{kSlice, kPad, 16, 0}, Case{kPad, kSlice, 64, 0}, Case{kMask, kIdentity, 64, 0}}) {
    Sketch s;
    const Value changed = s.Op("", {s.Data({})});
    s.last().collective = {{1}, 4, c.forward, c.backward, {.dim = 0, .blocks = 2}, {.dim = 1}};
    s.Op("sum", {s.Op("sin", {s.Op("view", {changed, List({-1, c.columns})})})});
    Program program = Chain(8);
    program.graphs[2] = s.graph;
    program.regions = {{kLayers, kLayers + 1}};

    const SegmentReplay work = ReplayOf(program).segments.back();
    if (c.bytes == 0) {
      EXPECT_THAT(work.forward.transfers, IsEmpty());
      EXPECT_THAT(work.backward.transfers, IsEmpty());
      continue;
    }
    EXPECT_THAT(work.forward.transfers, ElementsAre(IsTransfer(c.forward, c.bytes)));
    EXPECT_THAT(work.recompute.transfers, ElementsAre(IsTransfer(c.forward, c.bytes)));
    EXPECT_THAT(work.backward.transfers, ElementsAre(IsTransfer(c.backward, c.bytes)));
  }
}

TEST(ReplayTest, AFailureIsNamedAndLeavesTheRunnerUsable) {
  const std::unique_ptr<Runner> runner = MakeFakeRunner(DeviceType::kCpu);
  const Program good = Chain(8, std::vector{0});
  Program mismatched = good, dangling = good;
  mismatched.parameters[2].input.type.shape[0] = 3;
  dangling.segments[2].inputs[0] = "nothing";
  EXPECT_THAT(runner->ReplayProgram(mismatched, OptimizerNamed("none")).status().message(),
              HasSubstr("node \"n0\""));
  EXPECT_THAT(runner->ReplayProgram(dangling, OptimizerNamed("none")).status().message(),
              HasSubstr("\"nothing\""));
  EXPECT_EQ(runner->ReplayProgram(good, OptimizerNamed("none"))->peak.total(),
            ReplayOf(good).peak.total());
}

}  // namespace
}  // namespace meshplan

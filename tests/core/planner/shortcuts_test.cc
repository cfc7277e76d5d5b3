// What makes the planner fast must not change its plans.

#include <map>
#include <memory>
#include <random>
#include <string>
#include <tuple>
#include <vector>

#include "core/cluster/parse.h"
#include "core/planner/planner.h"
#include "core/torch/fake_runner.h"
#include "core/torch/replay/replay.h"
#include "gtest/gtest.h"
#include "tests/core/planner/residual.h"

namespace meshplan {
namespace {

// With a tied head, a mask that all layers read and some in part, a buffer and a side value in
// each, a frozen start and one layer of another width.
Graph Irregular(int layers) {
  Sketch s;
  const Value table = s.Weight({512, 64});
  const Value mask = s.Op("sigmoid", {s.Data({2048, 64})});
  const Value column = s.Data({2048, 1});
  Value x = s.Op("embedding", {table, s.Data({2048}, DType::kInt64)});
  for (int layer = 0; layer < layers; ++layer) {
    const int64_t width = layer == layers / 2 ? 512 : 128;
    const auto weight = [&](Shape shape) {
      return s.Add(InputKind::kParameter, {DType::kFloat32, std::move(shape)}, layer > 1);
    };
    Value h = s.Op("linear", {s.Op("mul.Tensor", {x, mask}), weight({width, 64})});
    const Value buffer = s.Add(InputKind::kBuffer, {DType::kFloat32, {width}}, false);
    h = s.Op("mul.Tensor", {h, buffer});
    h = s.Op("mul.Tensor", {h, s.Op("add.Tensor", {column, buffer})});
    if (layer % 8 < 4)
      h = s.Op("mul.Tensor", {h, s.Op("slice.Tensor", {mask, 1, layer, layer + 1})});
    x = s.Op("add.Tensor", {x, s.Op("linear", {s.Op("silu", {h}), weight({64, width})})});
  }
  s.Op("cross_entropy_loss", {s.Op("linear", {x, table}), s.Data({2048}, DType::kInt64)});
  return s.graph;
}

struct Request {
  Graph graph;
  PlanOptions options;
};

// Slow links make for pipelines, and a small budget for regions and accumulation.
Request RandomRequest(int seed) {
  std::mt19937 random(seed);
  const int layers = 12 + random() % 12;
  Request request{seed % 2 == 0 ? Residual(layers) : Irregular(layers)};
  PlanOptions& options = request.options;
  options.cluster = *ParseCluster(seed % 3 == 0 ? "cpu:4x1" : "h100-80gb:2x2");
  options.optimizer = random() % 2 == 0 ? OptimizerNamed("adamw") : OptimizerNamed("none");
  options.micro_batches = 1;
  const auto runner = MakeFakeRunner(options.cluster.device.type);
  const MemoryByKind peak = MakePlan(request.graph, options, *runner)->peak;
  options.memory_budget = peak.total() - peak.activation_bytes * (random() % 6) / 10;
  if (random() % 2 == 0) options.micro_batches = 0;
  if (options.micro_batches == 0) options.cluster.inter_node.bytes_per_second = 1e7;
  return request;
}

// Replays each program that the planner tries both ways.
class ComparingRunner : public Runner {
 public:
  explicit ComparingRunner(const Cluster& cluster)
      : cluster_(cluster), runner_(MakeFakeRunner(cluster.device.type)) {}

  absl::StatusOr<Trace> TraceGraph(const Graph& graph) override {
    return runner_->TraceGraph(graph);
  }
  absl::StatusOr<Replay> ReserveProgram(const Program& program, Optimizer optimizer,
                                        int threads) override {
    return runner_->ReserveProgram(program, optimizer, threads);
  }
  absl::StatusOr<Recording> RecordProgram(const Program& program, Optimizer optimizer) override {
    const Recording whole = *RecordOnFakeDevice(program, optimizer, {cluster_.device.type},
                                                /*skips_repeats=*/false);
    Recording quick = *runner_->RecordProgram(program, optimizer);
    const Timing timing(cluster_, program.mesh);
    const auto facts = [&](const Recording& recording) {
      std::map<StorageId, int64_t> numbers;
      std::vector<std::vector<double>> nodes;
      for (const Recording::Node& node : recording.nodes) {
        std::vector<double>& row = nodes.emplace_back(1, timing.Seconds(node.forward));
        for (int64_t bytes :
             {node.forward_start, node.forward_peak, node.backward_start, node.backward_peak})
          row.push_back(bytes);
        row.push_back(node.saving_kernels ? *node.saving_kernels : -1.0);
        for (const auto* list : {&node.used, &node.saved, &node.results}) {
          row.push_back(list->size());
          for (StorageId storage : *list) {
            row.push_back(numbers.try_emplace(storage, numbers.size()).first->second);
            row.push_back(recording.storage_bytes[storage]);
          }
        }
      }
      return nodes;
    };
    EXPECT_TRUE(facts(quick) == facts(whole));
    shortened += quick.storage_bytes.size() < whole.storage_bytes.size();
    return quick;
  }
  absl::StatusOr<Replay> ReplayProgram(const Program& program, Optimizer optimizer) override {
    const Replay whole = *ReplayOnFakeDevice(program, optimizer, {cluster_.device.type},
                                             /*skips_repeats=*/false);
    Replay quick = *runner_->ReplayProgram(program, optimizer);
    const Timing timing(cluster_, program.mesh);
    const auto facts = [&](const Replay& replay) {
      std::vector<MemoryByKind> peaks = replay.mesh_peaks;
      peaks.insert(peaks.end(), {replay.peak, replay.update_peak});
      std::vector<double> seconds;
      std::vector<std::vector<int>> regathered;
      for (const SegmentReplay& segment : replay.segments) {
        peaks.insert(peaks.end(), {segment.forward_peak, segment.backward_peak});
        regathered.push_back(segment.regathered);
        for (const Work* work : {&segment.forward, &segment.backward, &segment.recompute}) {
          seconds.push_back(timing.Seconds(*work));
        }
      }
      return std::tuple(peaks, seconds, regathered, replay.offloaded_bytes);
    };
    EXPECT_TRUE(facts(quick) == facts(whole));
    EXPECT_EQ(Reserved(program, optimizer, /*skips_repeats=*/true),
              Reserved(program, optimizer, /*skips_repeats=*/false));
    pipelines += program.stages.size() > 1;
    with_regions += !program.regions.empty();
    return quick;
  }

  int pipelines = 0, with_regions = 0, shortened = 0;

 private:
  std::vector<int64_t> Reserved(const Program& program, Optimizer optimizer,
                                bool skips_repeats) const {
    const ReplayDevice device{.type = cluster_.device.type, .memory = {.total_bytes = 1 << 30}};
    const Replay replay =
        *ReserveOnFakeDevice(program, optimizer, device, skips_repeats ? 2 : 1, skips_repeats);
    std::vector<int64_t> bytes;
    for (const Reservation& mesh : replay.reservations)
      bytes.insert(bytes.end(), {mesh.reserved_bytes, mesh.main_pool_bytes});
    return bytes;
  }

  Cluster cluster_;
  std::unique_ptr<Runner> runner_;
};

constexpr int kRequests = 24;

TEST(Shortcuts, SkippingRepeatsChangesNoReplayOrRecording) {
  int pipelines = 0, with_regions = 0, shortened = 0;
  for (int seed = 0; seed < kRequests; ++seed) {
    SCOPED_TRACE(seed);
    const auto [graph, options] = RandomRequest(seed);
    ComparingRunner runner(options.cluster);
    ASSERT_TRUE(MakePlan(graph, options, runner).ok());
    pipelines += runner.pipelines;
    with_regions += runner.with_regions;
    shortened += runner.shortened;
  }
  EXPECT_GT(pipelines, 10);
  EXPECT_GT(with_regions, 10);
  EXPECT_GT(shortened, 5);
}

TEST(Shortcuts, ThreadsChangeNoPlan) {
  for (int seed = 0; seed < kRequests; ++seed) {
    Request request = RandomRequest(seed);
    const auto facts = [&](int threads) {
      request.options.threads = threads;
      const Plan plan = *MakePlan(request.graph, request.options,
                                  *MakeFakeRunner(request.options.cluster.device.type));
      std::vector<double> others;
      others.reserve(plan.runners_up.size());
      for (const RunnerUp& other : plan.runners_up) others.push_back(other.step_seconds);
      return std::tuple(plan.step.total(), plan.peak, plan.gap, plan.sequence, plan.program.mesh,
                        others);
    };
    const auto alone = facts(1);
    for (int threads : {2, 6}) EXPECT_EQ(facts(threads), alone) << seed << " on " << threads;
  }
}

}  // namespace
}  // namespace meshplan

// What the planner answers: a program, the predictions for it, and its description for people. The
// API's messages of the same names describe the fields. Sizes are bytes on the fullest device.

#ifndef MESHPLAN_CORE_PLAN_PLAN_H_
#define MESHPLAN_CORE_PLAN_PLAN_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "core/plan/options.h"
#include "core/program/program.h"

namespace meshplan {

struct TimeByKind {
  double compute_seconds = 0;
  double recompute_seconds = 0;
  double collective_seconds = 0;
  double parameter_traffic_seconds = 0;
  double optimizer_seconds = 0;
  double offload_seconds = 0;
  double pipeline_seconds = 0;
  double launch_seconds = 0;

  double total() const {
    return compute_seconds + recompute_seconds + collective_seconds + parameter_traffic_seconds +
           optimizer_seconds + offload_seconds + pipeline_seconds + launch_seconds;
  }
  TimeByKind& operator+=(const TimeByKind& other) {
    compute_seconds += other.compute_seconds;
    recompute_seconds += other.recompute_seconds;
    collective_seconds += other.collective_seconds;
    parameter_traffic_seconds += other.parameter_traffic_seconds;
    optimizer_seconds += other.optimizer_seconds;
    offload_seconds += other.offload_seconds;
    pipeline_seconds += other.pipeline_seconds;
    launch_seconds += other.launch_seconds;
    return *this;
  }
};

// The rest of a step is estimated.
struct TimeByOrigin {
  double measured_seconds = 0;
  double scaled_seconds = 0;
  double extrapolated_seconds = 0;  // A part of the estimated rest.
};

struct ParameterLayout {
  std::vector<std::string> names;
  std::string sharding_spec;
  Storage storage;

  bool operator==(const ParameterLayout&) const = default;
};

struct CollectiveCount {
  CollectiveKind kind = CollectiveKind::kAllReduce;
  int axis = 0;
  int count = 0;

  bool operator==(const CollectiveCount&) const = default;
};

struct ChunkedLossSummary {
  int64_t rows = 0;
  bool recomputes = false;
  int64_t logits_bytes = 0;

  bool operator==(const ChunkedLossSummary&) const = default;
};

struct Block {
  std::string name;
  int count = 1;
  KeepMode keep = KeepMode::kAll;
  std::string input_spec;
  std::vector<ParameterLayout> parameters;
  std::vector<CollectiveCount> collectives;
  std::vector<std::string> recomputed;
  int reruns = 0;
  bool offloads = false;
  std::vector<ChunkedLossSummary> chunked_losses;
  int fp8_products = 0;
  int64_t tile_rows = 0;
  std::string_view attention_kernel;

  bool operator==(const Block&) const = default;
};

// What a plan does with one node of the graph.
struct NodePlan {
  std::string name;
  std::vector<std::string> sharding_spec;
  int64_t fwd_comm = 0, bwd_comm = 0;
  std::vector<int> activation_checkpoint;
  bool to_offload = false;
  int reruns = 0;

  // As in the MetaInfo of the whole node, for one micro-batch in the plan's precision.
  std::string op, module_path;
  std::vector<TensorType> outputs;
  std::vector<std::string> parameters;
  int64_t saved_size = 0, fwd_flop = 0, bwd_flop = 0;
};

// A part of a step, and the most that is live in it.
struct Period {
  enum Pass { kPrologue, kForward, kBackward, kUpdate, kBackwardWeights, kGather, kReduce };

  Pass pass = kPrologue;
  int segment = 0;
  std::string module;
  double seconds = 0;
  MemoryByKind peak;
};

// A stretch of time in which the host, or one stream of a mesh's devices, works on a part of a
// step.
struct Activity {
  enum Track { kHost, kCompute, kGather, kReduce, kPipeline };

  int mesh = 0;
  Track track = kCompute;
  Period::Pass pass = Period::kPrologue;
  int stage = 0, micro_batch = 0;
  std::optional<int> segment;  // Without one, it is the whole pass.
  double start_seconds = 0, end_seconds = 0;
};

struct StageSummary {
  int mesh = 0;
  std::string first_module, last_module;
  double forward_seconds = 0, backward_seconds = 0;
  int64_t peak_bytes = 0, reserved_bytes = 0;
};

// How the devices and the batch are divided, before any tensor is placed.
struct Arrangement {
  Mesh mesh;  // Of one stage.
  int meshes = 1, interleave = 1, micro_batches = 1;
  RowShares row_shares;

  // They are the cluster's first. Any others stay idle.
  int64_t devices() const { return DevicesOf(mesh) * meshes; }
  PipelineShape shape() const { return {meshes, meshes * interleave, micro_batches}; }
  bool operator==(const Arrangement&) const = default;
  bool operator<(const Arrangement& other) const {
    return std::tie(mesh, meshes, interleave, micro_batches, row_shares) <
           std::tie(other.mesh, other.meshes, other.interleave, other.micro_batches,
                    other.row_shares);
  }
};

struct RunnerUp {
  Arrangement arrangement;
  double step_seconds = 0;
  int64_t peak_bytes = 0;
  std::string reason;
  bool fits = false;
};

struct Advice {
  std::string change;
  StandardLayout layout;
  double step_seconds = 0;
  int64_t peak_bytes = 0;
};

struct Gain {
  std::string_view name;  // An implementation's, or "compile", "overlap" or "prefetch".
  bool is_taken = false;
  double seconds = 0;
};

// The best plan so far, if there is one.
struct SearchProgress {
  std::optional<double> step_seconds, gap;
};
using SearchObserver = std::function<void(const SearchProgress&)>;

// What the replay of a program tells.
struct Prediction {
  MemoryByKind peak;
  TimeByKind step;
  TimeByOrigin step_by_origin;
  double host_seconds = 0;
  int64_t launches = 0;
  std::vector<Period> timeline;
  int64_t host_bytes = 0, recompute_flop = 0;
  int64_t cudnn_bytes = 0;  // Left free for its workspace, which is no part of the peak.
  std::vector<StageSummary> stages;
  std::vector<Graph> unmeasured;  // As in the replay.
};

struct Plan : Prediction {
  int64_t memory_budget = 0, reserved_bytes = 0;
  std::vector<int64_t> main_pool_bytes;
  double gap = 0;
  double least_step_seconds = 0;  // Of any plan on the cluster.
  int64_t tokens = 0;
  double seconds_at_peak = 0;  // Of the step's useful arithmetic, on one mean device.
  bool cut_short = false;      // By the time limit, so another run may give another plan.
  std::vector<std::string> warnings;
  std::vector<Block> blocks;
  std::vector<NodePlan> nodes;
  std::vector<Gain> gains;
  std::vector<Activity> activities;
  std::string sequence;
  std::string schedule;
  Axes data_axes;
  // With these, the program is that of a batch in which every position has the largest share, and
  // `batch` has the user inputs of the largest one that a step takes.
  RowShares row_shares;
  std::vector<Input> batch;
  ByWork step_by_work{};
  std::vector<RunnerUp> runners_up;
  std::optional<StandardLayout> layout;
  std::optional<double> free_step_seconds;
  std::optional<Advice> advice;
  Program program;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLAN_PLAN_H_

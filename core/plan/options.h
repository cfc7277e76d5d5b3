// What the planner is asked. The API's messages of the same names describe the fields. Sizes are
// bytes on one device.

#ifndef MESHPLAN_CORE_PLAN_OPTIONS_H_
#define MESHPLAN_CORE_PLAN_OPTIONS_H_

#include <array>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "core/cluster/cluster.h"
#include "core/cluster/timing.h"
#include "core/program/program.h"
#include "core/program/schedules.h"
#include "core/runner/replay.h"

namespace meshplan {

// What a segment keeps for backward, from most to least. kSome only describes what is none of
// these.
enum class KeepMode { kAll, kMatmul, kAttention, kInput, kSome };

struct Pin {
  std::string pattern;
  std::string placement;        // Empty if it is left to the search.
  std::optional<bool> sharded;  // How the parameters are stored.
  std::optional<KeepMode> keep;
  std::string input, queries;  // Placements too.
  std::optional<bool> offload;
  bool on_host = false;  // The parameters are stored there.
};

// A layout as training stacks describe one.
struct StandardLayout {
  enum class Recompute { kNone, kSelectiveAttention, kSelectiveOp, kFull };
  static constexpr std::array<std::string_view, 4> kRecomputeNames = {"none", "selective_attention",
                                                                      "selective_op", "full"};

  int dp = 1, fsdp = 1, zero = 0, tp = 1, cp = 1, pp = 1, ep = 1;
  int expert_tp = 0;
  int micro_batch = 0;
  int interleave = 1;
  bool sequence_parallel = false;
  Recompute recompute = Recompute::kNone;
  Kernels kernels;
  std::optional<DType> reduce_dtype;
  bool chunked_loss = false;
  bool overlap = false;

  bool operator==(const StandardLayout&) const = default;
};

// Where a running job keeps one parameter.
struct ResidentParameter {
  std::vector<std::optional<Split>> splits;  // By mesh axis.
  Axes shard_axes, replicate_axes;
  int shard_dim = 0;
  std::vector<int> meshes;
  DType dtype;
  int64_t stored_bytes = 0;
  bool was_trained = false;
  bool on_host = false;
};

struct Residence {
  int meshes = 1, interleave = 1;
  std::map<std::string, ResidentParameter, std::less<>> parameters;
  bool has_new_autocast = false;
  bool folds = false;
};

enum class Target { kTorchtitan, kMegatron, kDeepSpeed };

struct PlanOptions {
  Cluster cluster;
  Mesh mesh;  // Empty: searched.
  std::optional<int64_t> memory_budget;
  Optimizer optimizer = Optimizers().front();
  std::vector<Pin> pins;
  absl::Duration time_limit = absl::InfiniteDuration();
  int micro_batches = 0;  // 0: searched.
  bool per_micro_batch = false;
  bool compile = false;
  bool accumulate = false;
  int64_t batch = 0, seq = 0;  // As `Resized` takes them. The planner is given its result.
  const PipelineSchedule* schedule = nullptr;  // Null: searched.
  std::optional<Residence> residence;
  std::optional<Precision> precision;
  std::optional<Target> target;
  // If set, the plan is an estimate of this layout. It is compared with others if `advise`.
  std::optional<StandardLayout> layout;
  bool advise = true;
  int threads = 1;  // They change only how long it takes.

  // The schedule that the search starts with.
  const PipelineSchedule& first_schedule() const {
    if (schedule != nullptr) return *schedule;
    return residence && residence->folds ? FoldingSchedule() : DefaultSchedule();
  }
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLAN_OPTIONS_H_

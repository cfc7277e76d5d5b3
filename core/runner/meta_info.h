// The results of analysing a graph: the MetaInfo of each node, and their totals. docs/numbers.md
// defines each field. Sizes are in bytes and times in seconds.

#ifndef MESHPLAN_CORE_RUNNER_META_INFO_H_
#define MESHPLAN_CORE_RUNNER_META_INFO_H_

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/numeric/int128.h"
#include "core/graph/graph.h"

namespace meshplan {

struct MemoryCost {
  int64_t activation = 0, parameter = 0, temp = 0, buffer = 0;
};

struct ElementwiseCost {
  MemoryCost fwd, bwd, total;
  int64_t fwd_flop = 0, bwd_flop = 0;
  std::vector<TensorType> fwd_in, fwd_buffer, fwd_out;
};

enum class Origin { kSimulated, kRule, kMeasured };

struct MetaInfo {
  std::string name, op, module_path;
  Origin origin = Origin::kSimulated;
  std::vector<TensorType> inputs, outputs;
  std::vector<std::string> parameters, buffers;
  int64_t param_size = 0, buffer_size = 0;
  std::vector<bool> is_alias;
  int64_t saved_size = 0, output_size = 0, temp_size = 0, accumulate_size = 0, backward_size = 0;
  int64_t fwd_flop = 0, bwd_flop = 0;
  double fwd_time = 0, bwd_time = 0;
  int64_t fwd_workspace = 0, bwd_workspace = 0;
  int context_end = 0;
  std::optional<ElementwiseCost> elementwise_cost;
};

struct SavedStorage {
  std::string value;
  int64_t bytes = 0;
};

struct Totals {
  int64_t parameter_bytes = 0, buffer_bytes = 0, saved_bytes = 0, peak_bytes = 0;
  // A large job's pass 64 bits.
  absl::int128 fwd_flop = 0, bwd_flop = 0, fwd_matmul_flop = 0, bwd_matmul_flop = 0;
};

struct Analysis {
  std::vector<MetaInfo> nodes;
  std::vector<SavedStorage> context;
  Totals totals;
  std::vector<std::pair<std::string, int64_t>> parameter_sizes;
  std::vector<Graph> unmeasured;  // As in a trace.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_RUNNER_META_INFO_H_

// Makes a model of a captured graph. The passes run in this order, with a new trace after each:
// remove writes in place, apply the precision, unfuse attention if asked, normalize, join the parts
// that can be tiled, and make compiled blocks if asked. The model has the graph's loss and
// gradients.

#ifndef MESHPLAN_CORE_MODEL_BUILD_H_
#define MESHPLAN_CORE_MODEL_BUILD_H_

#include <limits>
#include <optional>

#include "absl/status/statusor.h"
#include "core/model/model.h"
#include "core/model/normalize.h"
#include "core/model/precision.h"
#include "core/runner/runner.h"

namespace meshplan {

// What makes a model differ from its capture.
struct Rewrites {
  std::optional<Precision> precision;
  bool unfused_attention = false;
  AttentionKernel attention = AttentionKernel::kNone;
  Fusions fusions;
  // As `FindTiledParts` takes it, for each row of the batch. Parts are tiled only if losses are
  // fused.
  double tiled_mlp_bytes = std::numeric_limits<double>::infinity();
  std::optional<DeviceType> compiles_for;
  bool starts_with_gradients = false;
  // With a precision, by parameter: the dtype that it is used in, and one that it is stored in
  // unless it needs a wider one. Those that are left out follow from the graph.
  DTypesByName used, stored;
};

absl::StatusOr<Model> BuildModel(const Graph& graph, Runner& runner, const Rewrites& rewrites = {});

// The same for a graph that is normalized already. `is_derived` says that its inputs are another
// model's values, whose digits are in order.
absl::StatusOr<Model> ModelOf(Graph graph, Runner& runner, bool is_derived = false);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_BUILD_H_

// Pins are choices that the user has fixed by name pattern. This matches them to a model's
// parameters, segments and nodes. A pin that matches nothing is an error.

#ifndef MESHPLAN_CORE_PLANNER_CONSTRAINTS_PINS_H_
#define MESHPLAN_CORE_PLANNER_CONSTRAINTS_PINS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "core/model/model.h"
#include "core/planner/constraints/axis_roles.h"

namespace meshplan {

// What pins fix of a tensor's placement.
struct PlacementPin {
  // For each mesh axis, the dimension that it splits, or kUnsplit. Empty if that is left open.
  static constexpr int kUnsplit = -1;
  Shape split_dims;
  std::string source;  // For messages: the last pin that applies, such as `pins[0] ("*.weight")`.

  bool Allows(const Placement& placement) const;
};

struct ParameterPin : PlacementPin {
  std::optional<bool> sharded;
  std::optional<bool> on_host = false;      // The search chooses only where the host has room.
  std::optional<ParameterOption> resident;  // Of its storage, only the axes are fixed.
};

// The user's pins, applied to a model.
struct Pins {
  std::vector<ParameterPin> parameters;               // By ValueId, for all inputs.
  std::vector<std::optional<KeepMode>> keep;          // By segment.
  std::vector<std::optional<bool>> offload;           // By segment.
  std::vector<PlacementPin> inputs;                   // By segment, with one more for the loss.
  absl::flat_hash_map<NodeId, PlacementPin> queries;  // Of attention nodes.
  std::optional<AxisRoles> roles;                     // Of a standard layout.
  const Rows* unequal_rows = nullptr;  // The model's, if axis 0 deals them out unequally.
  std::vector<int> cuts;               // Of a residence, as in a layout,
  std::vector<int64_t> idle_bytes;     // and so are these.
  bool sums_under_autocast = true;     // Whether devices may hold terms of what autocast narrows.
};

// Checks what can be checked without the model.
absl::Status ValidatePins(const PlanOptions& options);

absl::StatusOr<Pins> ResolvePins(const PlanOptions& options, const Model& model);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_CONSTRAINTS_PINS_H_

#ifndef MESHPLAN_CORE_PLANNER_PINS_H_
#define MESHPLAN_CORE_PLANNER_PINS_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/planner/plan.h"
#include "core/sharding/model.h"

namespace meshplan {

// What pins fix of one parameter.
struct ParameterPin {
  // For each mesh axis, the dimension that it splits, or kUnsplit. Empty if that is left open.
  static constexpr int kUnsplit = -1;
  Shape split_dims;
  std::optional<bool> sharded;
  std::string source;  // For messages: the last pin that applies, such as `pins[0] ("*.weight")`.

  bool Allows(const Placement& placement) const;
};

// The user's pins, applied to a model.
struct Pins {
  std::vector<ParameterPin> parameters;       // By ValueId, for all inputs.
  std::vector<std::optional<KeepMode>> keep;  // By segment.
};

// Checks what can be checked without the model.
absl::Status ValidatePins(const PlanOptions& options);

absl::StatusOr<Pins> ResolvePins(const PlanOptions& options, const Model& model);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_PINS_H_

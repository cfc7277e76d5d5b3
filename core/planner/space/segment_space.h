// Lists the choices inside one segment, as variables for the solver.

#ifndef MESHPLAN_CORE_PLANNER_SPACE_SEGMENT_SPACE_H_
#define MESHPLAN_CORE_PLANNER_SPACE_SEGMENT_SPACE_H_

#include <map>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "core/cluster/timing.h"
#include "core/lowering/lowering.h"
#include "core/model/rows.h"
#include "core/planner/constraints/pins.h"
#include "core/planner/cost/node_costs.h"
#include "core/planner/space/keep_modes.h"
#include "core/solver/problem.h"

namespace meshplan {

// The options of one segment on one mesh. Nodes and parameters are counted by their position in the
// segment, so that the options serve every equal segment too.
//
// The variables are the placements of input and output, an option for each parameter, a strategy
// for each node, and a shared placement for each value that has several readers. Keep modes are the
// variants.
struct SegmentSpace {
  struct ParameterChoice {
    Variable variable = 0;
    std::vector<ParameterOption> options;
  };
  struct SharedPlacement {
    Variable variable = 0;
    std::vector<Placement> placements;
  };
  struct NodeChoice {
    Variable variable = 0;
    std::vector<Strategy> strategies;
    std::vector<NodeCost> costs;                         // Of each strategy.
    std::vector<std::optional<SharedPlacement>> shared;  // For each output.
  };

  std::vector<int> domains;
  std::vector<Placement> input;                // Of kInput.
  std::map<ValueId, SharedPlacement> carried;  // Into the segment that it was made for.
  std::vector<ParameterChoice> parameters;
  std::vector<NodeChoice> nodes;
  std::vector<KeepChoice> keep_choices;
  bool offloads = false;  // By a pin. The costs leave it out.
};

// What segment spaces are made from.
struct SpaceContext {
  const Model& model;
  const Pins& pins;
  Optimizer optimizer;
  const Timing& timing;
  NodeCostCache& node_costs;
  // The host is slower than the devices, so its calls count beside their time.
  bool is_host_bound = false;
  const Rows& rows;  // Only read if the model carries a value.
};

absl::StatusOr<SegmentSpace> MakeSegmentSpace(const SpaceContext& context, int segment);

// Whether `segment` is the first to read the parameter, and so chooses and pays for its storage.
bool Owns(const Model& model, int segment, ValueId parameter);

// Writes a choice into the layout, for any segment that is equal to the one of the space. Segments
// must come in order.
void ApplyChoice(const SegmentSpace& space, const Choice& choice, const Model& model, int segment,
                 Layout& layout);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SPACE_SEGMENT_SPACE_H_

// Lists the arrangements that a request leaves open. An arrangement divides the devices into the
// meshes of a pipeline, and the batch into micro-batches.

#ifndef MESHPLAN_CORE_PLANNER_SPACE_ARRANGEMENTS_H_
#define MESHPLAN_CORE_PLANNER_SPACE_ARRANGEMENTS_H_

#include <string_view>
#include <vector>

#include "core/plan/plan.h"
#include "core/planner/constraints/workload.h"

namespace meshplan {

// How many micro-batches' activations of all its stages a mesh holds at once.
double InFlight(const PipelineSchedule& schedule, const Arrangement& arrangement, int mesh);

// Why the model cannot run as this pipeline, or an empty text.
std::string_view PipelineObstacle(const Workload& workload, const Arrangement& arrangement);

// All that the options leave open. A mesh has one axis, or a second one inside the nodes. Those
// without a pipeline and with the fewest micro-batches come first.
std::vector<Arrangement> Arrangements(const Workload& workload);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SPACE_ARRANGEMENTS_H_

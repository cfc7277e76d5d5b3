// Lists the arrangements that a request leaves open. An arrangement divides the devices into the
// meshes of a pipeline, and the batch into micro-batches, whose rows may be dealt out unequally.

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
// Left out, the schedule is the first that the options give.
std::string_view PipelineObstacle(const Workload& workload, const Arrangement& arrangement,
                                  const PipelineSchedule* schedule = nullptr);

// All that the options leave open on the whole cluster. A mesh has one axis, or a second one that
// lies inside the nodes or divides the experts. Those without a pipeline and with the fewest
// micro-batches come first.
std::vector<Arrangement> Arrangements(const Workload& workload);
// The same on the cluster's first so many devices.
std::vector<Arrangement> ArrangementsOn(const Workload& workload, int devices);

// So many meshes of so many devices each.
struct Division {
  int meshes = 1, devices = 1;
};

// Those that leave whole nodes idle, with meshes that divide the batch's tokens. The largest come
// first. There are none if the options fix the mesh, or are for another stack.
std::vector<Division> SmallerDivisions(const Workload& workload);

std::vector<Arrangement> Arrangements(const Workload& workload, const Division& division);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SPACE_ARRANGEMENTS_H_

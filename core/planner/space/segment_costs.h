// Gives a segment's choices their costs for the solver, in seconds a step and bytes on one device.

#ifndef MESHPLAN_CORE_PLANNER_SPACE_SEGMENT_COSTS_H_
#define MESHPLAN_CORE_PLANNER_SPACE_SEGMENT_COSTS_H_

#include "core/planner/space/segment_space.h"
#include "core/solver/problem.h"

namespace meshplan {

// The time and memory of every choice in a segment's space, as terms of one or two variables.
// These are estimates that rank choices. What a plan promises comes from its replay.
Subproblem CostSegment(const SpaceContext& context, int segment, const SegmentSpace& space);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SPACE_SEGMENT_COSTS_H_

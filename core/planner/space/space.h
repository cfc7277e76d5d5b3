// Translates between a model and the solver: all choices to a `Problem`, and a `Solution` to a
// layout.

#ifndef MESHPLAN_CORE_PLANNER_SPACE_SPACE_H_
#define MESHPLAN_CORE_PLANNER_SPACE_SPACE_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "core/planner/space/segment_space.h"
#include "core/solver/problem.h"

namespace meshplan {

// All layouts of a model on one mesh, as a problem for the solver with a stage for each segment.
// Equal segments share one space and one subproblem.
struct Space {
  Mesh mesh;
  Problem problem;
  // With a last variant that keeps nothing, so that its bound covers long regions.
  Problem relaxed;
  std::vector<SegmentSpace> segments;  // One for each subproblem.
  int64_t fixed_bytes = 0;  // Of what no choice changes: the batch, buffers and the like.
};

absl::StatusOr<Space> MakeSpace(const Model& model, const Pins& pins, Optimizer optimizer,
                                const Timing& timing, Runner& runner);

// The result refers to `space`.
Layout LayoutOf(const Space& space, const Solution& solution, const Model& model);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SPACE_SPACE_H_

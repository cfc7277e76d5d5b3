// Targets are other training stacks. This says which standard layouts each can run.

#ifndef MESHPLAN_CORE_PLANNER_CONSTRAINTS_TARGETS_H_
#define MESHPLAN_CORE_PLANNER_CONSTRAINTS_TARGETS_H_

#include <vector>

#include "core/model/model.h"
#include "core/plan/plan.h"

namespace meshplan {

// What all layouts of a request have in common: their kernels and the dtype of their reductions.
StandardLayout BaseLayout(const PlanOptions& options);

// Whether its optimizer keeps float32 copies of 16-bit weights, whatever the precision.
bool AlwaysHasMasters(Target target);

// The layouts in which the options' target can run an arrangement of a batch, without
// recomputation. The inner of two axes is tensor parallelism, and so is a lone one if it lies in a
// node.
std::vector<StandardLayout> TargetLayouts(const PlanOptions& options, const Model& model,
                                          const Arrangement& arrangement, int64_t rows);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_CONSTRAINTS_TARGETS_H_

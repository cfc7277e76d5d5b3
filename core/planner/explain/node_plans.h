// Describes a plan node by node, for the report and for `Analyze`. Nothing here bears on the
// program.

#ifndef MESHPLAN_CORE_PLANNER_EXPLAIN_NODE_PLANS_H_
#define MESHPLAN_CORE_PLANNER_EXPLAIN_NODE_PLANS_H_

#include <vector>

#include "core/lowering/lowering.h"
#include "core/plan/plan.h"
#include "core/runner/runner.h"

namespace meshplan {

// One for each node of the model that depends on a parameter.
std::vector<NodePlan> NodePlans(const Model& model, const Layout& layout, Runner& runner);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_EXPLAIN_NODE_PLANS_H_

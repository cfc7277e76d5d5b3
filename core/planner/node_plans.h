#ifndef MESHPLAN_CORE_PLANNER_NODE_PLANS_H_
#define MESHPLAN_CORE_PLANNER_NODE_PLANS_H_

#include <vector>

#include "core/graph/runner.h"
#include "core/planner/plan.h"
#include "core/sharding/lowering.h"

namespace meshplan {

// One for each node of the model that depends on a parameter.
std::vector<NodePlan> NodePlans(const Model& model, const Layout& layout, Runner& runner);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_NODE_PLANS_H_

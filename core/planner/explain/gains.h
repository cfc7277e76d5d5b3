// Says what each kind of implementation gains a plan, or would gain it.

#ifndef MESHPLAN_CORE_PLANNER_EXPLAIN_GAINS_H_
#define MESHPLAN_CORE_PLANNER_EXPLAIN_GAINS_H_

#include <vector>

#include "core/cluster/timing.h"
#include "core/lowering/lowering.h"
#include "core/model/model.h"
#include "core/plan/plan.h"
#include "core/runner/runner.h"

namespace meshplan {

// Each is the difference that it makes to a device's kernels in a step, if all else stays as it
// is. A new search could also use the memory that is spared.
std::vector<Gain> GainsOf(const Model& model, const Layout& layout, const Timing& timing,
                          Runner& runner);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_EXPLAIN_GAINS_H_

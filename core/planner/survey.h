// Says roughly how fast a job is on each number of a cluster's nodes, in less time than one search
// takes. So a choice between sizes needs to search only those that may be worth having.

#ifndef MESHPLAN_CORE_PLANNER_SURVEY_H_
#define MESHPLAN_CORE_PLANNER_SURVEY_H_

#include <vector>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/plan/plan.h"
#include "core/runner/runner.h"

namespace meshplan {

// The lowest rough step time with all of 1, 2, 3 and more nodes at work. It errs on the low side,
// and is infinite where the model is far from fitting. The arguments are those of `MakePlan`.
absl::StatusOr<std::vector<double>> SurveyNodes(const Graph& graph, const PlanOptions& options,
                                                Runner& runner);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SURVEY_H_

// The planner's entry point: from a graph and a cluster to a plan. docs/search.md describes the
// search.

#ifndef MESHPLAN_CORE_PLANNER_PLANNER_H_
#define MESHPLAN_CORE_PLANNER_PLANNER_H_

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/plan/plan.h"
#include "core/runner/runner.h"

namespace meshplan {

// Checks what can be checked without the graph.
absl::Status ValidateOptions(const PlanOptions& options);

// Finds the fastest plan whose replayed peak is within the budget. `graph` is valid, and `runner`
// stands for the cluster's device. Unless the time limit cuts it short, the result is
// deterministic.
//
// If no plan fits, the status is FAILED_PRECONDITION, and `MinMemoryBudget` reads it. If the time
// limit passes before a plan is found, it is DEADLINE_EXCEEDED. `observe` is called when the graph
// has been traced, and after each arrangement.
//
// With `options.layout`, the plan is that layout's, and its peak may exceed the budget.
absl::StatusOr<Plan> MakePlan(const Graph& graph, const PlanOptions& options, Runner& runner,
                              const SearchObserver& observe = {});

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_PLANNER_H_

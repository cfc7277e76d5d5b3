// The search over the standard layouts that another training stack can run.

#ifndef MESHPLAN_CORE_PLANNER_STANDARD_TARGET_SEARCH_H_
#define MESHPLAN_CORE_PLANNER_STANDARD_TARGET_SEARCH_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "core/planner/constraints/workload.h"
#include "core/planner/standard/standard_planner.h"

namespace meshplan {

// The fastest layout within the budget that the request's target can run. The statuses are those of
// `MakePlan`.
absl::StatusOr<StandardLayout> SearchTarget(const Workload& workload, StandardPlanner& standard,
                                            int64_t budget, Deadline& deadline);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_STANDARD_TARGET_SEARCH_H_

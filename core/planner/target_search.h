#ifndef MESHPLAN_CORE_PLANNER_TARGET_SEARCH_H_
#define MESHPLAN_CORE_PLANNER_TARGET_SEARCH_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "core/planner/aim.h"
#include "core/planner/standard.h"
#include "core/planner/workload.h"

namespace meshplan {

// The fastest layout within the budget that the request's target can run. The statuses are those of
// `MakePlan`.
absl::StatusOr<StandardLayout> SearchTarget(const Workload& workload, Estimator& estimator,
                                            int64_t budget, Deadline& deadline);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_TARGET_SEARCH_H_

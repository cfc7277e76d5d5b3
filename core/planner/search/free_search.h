// The search over all plans, as opposed to that over standard layouts. It refines the best
// arrangements, and finds the smallest budget when the given one is too small. Budgets are live
// bytes on one device.

#ifndef MESHPLAN_CORE_PLANNER_SEARCH_FREE_SEARCH_H_
#define MESHPLAN_CORE_PLANNER_SEARCH_FREE_SEARCH_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "core/base/deadline.h"
#include "core/plan/plan.h"
#include "core/planner/constraints/workload.h"

namespace meshplan {

// The fastest plan within the budget over all arrangements, with its runners-up. The statuses are
// those of `MakePlan`.
absl::StatusOr<Plan> SearchFreely(Workload& workload, int64_t budget, Deadline& deadline,
                                  const SearchObserver& observe = {});

// Its step time alone, or nothing if the joint search finds no plan.
absl::StatusOr<std::optional<double>> FreeSeconds(Workload& workload, int64_t budget,
                                                  Deadline& deadline);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SEARCH_FREE_SEARCH_H_

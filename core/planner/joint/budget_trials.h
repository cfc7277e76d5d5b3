// The loop that brings a search, which only estimates memory, to a budget in replayed bytes.
//
//     allow 100   the search estimates 100   the replay shows 107
//     allow  93   the search estimates  92   the replay shows  99     it fits

#ifndef MESHPLAN_CORE_PLANNER_JOINT_BUDGET_TRIALS_H_
#define MESHPLAN_CORE_PLANNER_JOINT_BUDGET_TRIALS_H_

#include <cstdint>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/base/deadline.h"

namespace meshplan {

// What a search proposed when it was allowed some bytes, and what the replay of that showed.
struct Trial {
  double estimate = 0;
  int64_t peak = 0;
  bool is_smallest = false;  // It found nothing, and proposed its smallest instead.
};

// A search's estimate of a peak is off by an amount that is much the same for similar proposals.
// So this calls `propose` a few times, and moves what it allows by the last replay's distance from
// the budget, down or up. It stops when `propose` has no proposal.
absl::Status TryBudgets(
    int64_t budget, double allowed, Deadline& deadline,
    absl::FunctionRef<absl::StatusOr<std::optional<Trial>>(double allowed)> propose);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_JOINT_BUDGET_TRIALS_H_

// The error for a budget that no plan meets. It carries the smallest budget that one does, in
// bytes.

#ifndef MESHPLAN_CORE_PLAN_INFEASIBLE_H_
#define MESHPLAN_CORE_PLAN_INFEASIBLE_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "core/plan/options.h"

namespace meshplan {

// The refusal of a budget, with the smallest that succeeds.
absl::Status Infeasible(const PlanOptions& options, int64_t budget, int64_t smallest,
                        std::string_view hint = "");

// The budget with which a request that failed for lack of memory succeeds.
std::optional<int64_t> MinMemoryBudget(const absl::Status& status);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLAN_INFEASIBLE_H_

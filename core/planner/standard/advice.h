// Finds the one change to a standard layout that gains the most.

#ifndef MESHPLAN_CORE_PLANNER_STANDARD_ADVICE_H_
#define MESHPLAN_CORE_PLANNER_STANDARD_ADVICE_H_

#include <optional>

#include "core/plan/plan.h"
#include "core/planner/standard/standard_planner.h"

namespace meshplan {

// Of the layouts that differ from that of `estimate` in one choice and fit its budget, the fastest,
// if that is faster or the estimate does not fit. Each data-parallel rank has `rows` rows.
std::optional<Advice> Advise(const Plan& estimate, int64_t rows, StandardPlanner& standard,
                             Deadline& deadline);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_STANDARD_ADVICE_H_

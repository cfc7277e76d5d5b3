// The choices that are made only for the winning arrangement and its closest rivals. Each takes a
// replay, and perhaps a search.

#ifndef MESHPLAN_CORE_PLANNER_SEARCH_POLISH_H_
#define MESHPLAN_CORE_PLANNER_SEARCH_POLISH_H_

#include <optional>
#include <vector>

#include "core/planner/search/arrangement_search.h"

namespace meshplan {

// Tries whole layers as FSDP2's units, other schedules, and more overlap. It replaces the best
// result by what is faster within the budget, or as fast with fewer stages, and returns what the
// overlap has gained. Given the polished winner in more memory, it tries only that one's schedule
// and overlap in the same arrangement.
absl::StatusOr<std::vector<Gain>> Polish(const Workload& workload, ArrangementPlanners& planners,
                                         int64_t budget, Deadline& deadline,
                                         ArrangementResults& results,
                                         const std::optional<Candidate>& roomier = {});

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SEARCH_POLISH_H_

// Searches the few arrangements whose rough costs are the lowest, and compares their replayed
// times. The result does not depend on the number of threads.

#ifndef MESHPLAN_CORE_PLANNER_SEARCH_ARRANGEMENT_SEARCH_H_
#define MESHPLAN_CORE_PLANNER_SEARCH_ARRANGEMENT_SEARCH_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/memo.h"
#include "core/base/speculative_pool.h"
#include "core/planner/joint/arrangement_planner.h"
#include "core/planner/search/rough_costs.h"

namespace meshplan {

// The arrangements that a workload may run in, and their planners. It refers to the workload, and
// candidates point into it.
class ArrangementPlanners {
 public:
  explicit ArrangementPlanners(Workload& workload) : workload_(workload), rough_costs_(workload) {}

  const PlanOptions& options() const { return workload_.options(); }
  const RoughCostModel& rough_costs() const { return rough_costs_; }

  // It has a pipeline and accumulates only if it must. These get the benefit of the doubt, since
  // the rough costs know little about odd models.
  bool IsPlain(const Arrangement& arrangement) const;

  // Null if the model cannot run in an arrangement that nobody asked for. Thread-safe.
  absl::StatusOr<ArrangementPlanner*> PlannerOf(const Arrangement& arrangement);

 private:
  Workload& workload_;
  const RoughCostModel rough_costs_;
  Memo<Arrangement, absl::StatusOr<std::unique_ptr<ArrangementPlanner>>> planners_;
};

// An arrangement that was searched.
struct SearchedArrangement {
  Arrangement arrangement;
  double rough_seconds = 0;
  std::optional<Candidate> best;       // Within the budget.
  std::optional<Candidate> abandoned;  // One so far behind an earlier one that its search ended.

  const std::optional<Candidate>& shown() const { return best ? best : abandoned; }
};

struct ArrangementResults {
  std::vector<SearchedArrangement> arrangements;
  std::optional<Candidate> best;

  const SearchedArrangement* Find(const Arrangement& arrangement) const;  // Or null.
};

// Runs the joint search in the plain arrangements of `roughs` that are not far behind, and then in
// others for as long as they promise more. The remaining plain ones are the last resort. Given the
// results for a larger budget, it starts with their winner, and skips those that lose even with
// that memory.
absl::StatusOr<ArrangementResults> SearchArrangements(ArrangementPlanners& planners,
                                                      std::vector<RoughCost> roughs, int64_t budget,
                                                      Deadline& deadline, SpeculativePool& pool,
                                                      const SearchObserver& observe = {},
                                                      const ArrangementResults& roomier = {});

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SEARCH_ARRANGEMENT_SEARCH_H_

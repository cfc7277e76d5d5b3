// The second step within an arrangement. The solver recomputes only whole segments, and this finds
// better regions for the sharding that it chose. Budgets are live bytes on one device.

#ifndef MESHPLAN_CORE_PLANNER_JOINT_REGION_SEARCH_H_
#define MESHPLAN_CORE_PLANNER_JOINT_REGION_SEARCH_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/base/deadline.h"
#include "core/base/memo.h"
#include "core/base/speculative_pool.h"
#include "core/planner/joint/evaluator.h"
#include "core/recompute/flat.h"
#include "core/recompute/nested.h"

namespace meshplan {

// Chooses regions freely, op by op, once the sharding is fixed. It knows no pipelines, and refers
// to the evaluator. What a method finds does not depend on earlier calls.
class RegionSearch {
 public:
  explicit RegionSearch(Evaluator& evaluator) : evaluator_(evaluator) {}

  // Replaces `best` if it finds a faster candidate within the budget.
  absl::Status Refine(int64_t budget, Deadline& deadline, SpeculativePool& pool,
                      std::optional<Candidate>& best);

  // The seed with the regions that each search expects to need the least memory.
  absl::StatusOr<std::vector<Candidate>> Smallest(const Candidate& seed);

 private:
  // The searches for the regions of one layout.
  struct Searches {
    explicit Searches(PlainStep recorded) : plain(std::move(recorded)) {}

    const PlainStep plain;
    FlatSearch flat{plain.tape};
    NestedSearch nested{plain.tape};
  };

  absl::StatusOr<Searches*> SearchesFor(const Solution& solution);
  absl::StatusOr<Candidate> Evaluate(Candidate seed, const Recomputation& recomputation);
  bool IsWorthRegions(const Candidate& seed, int64_t budget,
                      const std::optional<Candidate>& best) const;
  absl::StatusOr<std::optional<Candidate>> FitRegions(const Candidate& seed, int64_t budget,
                                                      Deadline deadline,
                                                      std::optional<Candidate> best);
  // It replays only what may be faster than `to_beat`, which `offer` may change.
  absl::Status TryRegions(const Candidate& seed, CheckpointSearch& search, int64_t budget,
                          Deadline& deadline, absl::FunctionRef<void(const Candidate&)> offer,
                          const std::optional<Candidate>& to_beat = std::nullopt);
  absl::Status MinimizeRecomputedFlop(int64_t budget, Deadline& deadline, Candidate& best);

  Evaluator& evaluator_;
  Memo<std::vector<int>, absl::StatusOr<std::unique_ptr<Searches>>> searches_;  // By choices.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_JOINT_REGION_SEARCH_H_

// The search within one arrangement. It is called joint because it chooses sharding, parameter
// storage and recomputation together:
//
//     space --> solver --> candidate --> replay --> regions --> plan
//                 ^                        |
//                 +--- move the budget ----+
//
// Budgets are live bytes on one device.

#ifndef MESHPLAN_CORE_PLANNER_JOINT_ARRANGEMENT_PLANNER_H_
#define MESHPLAN_CORE_PLANNER_JOINT_ARRANGEMENT_PLANNER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/speculative_pool.h"
#include "core/plan/plan.h"
#include "core/planner/constraints/workload.h"
#include "core/planner/joint/candidate.h"
#include "core/planner/joint/evaluator.h"
#include "core/planner/joint/region_search.h"
#include "core/planner/space/space.h"

namespace meshplan {

// A candidate's program and its whole replay, with what a GPU's allocator reserves. That takes too
// much time and memory for any but a winner.
struct Rehearsal {
  Program program;
  Replay replay;
};

// Plans a model in one arrangement.
//
// What a method finds does not depend on earlier calls. `Propose`, `Smallest` and `Shrink` are
// thread-safe.
class ArrangementPlanner {
 public:
  using GoesOn = absl::FunctionRef<bool(const Candidate&)>;

  // It refers to `workload`. With a standard layout, it has only the choices that this leaves.
  static absl::StatusOr<std::unique_ptr<ArrangementPlanner>> Make(
      Workload& workload, Arrangement arrangement, const StandardLayout* layout = nullptr);

  const Arrangement& arrangement() const { return arrangement_; }
  const Model& model() const { return model_; }

  // Chooses sharding, storage and keep modes together. It returns each try at the budget, and ends
  // when `goes_on` rejects one. It starts from what `earlier` has shown, which is a result of its
  // own for another budget, with the same traffic weight and schedule.
  absl::StatusOr<std::vector<Candidate>> Propose(const Approach& approach, int64_t budget,
                                                 Deadline deadline, GoesOn goes_on,
                                                 const std::optional<Candidate>& earlier = {});
  // Takes a few proposals and chooses their regions freely, unless there is a pipeline. It
  // replaces `best` if it finds a faster candidate within the budget.
  absl::Status Refine(int64_t budget, Deadline& deadline, SpeculativePool& pool,
                      std::optional<Candidate>& best);

  // Lowers and replays it.
  absl::StatusOr<Candidate> Evaluate(Candidate candidate);
  // By mesh: the least budget that it fits.
  std::vector<int64_t> NeededBytes(const Candidate& candidate) const;
  // How much more of its parameters' traffic shows than would with work enough beside all of it.
  double AvoidableTrafficSeconds(const Candidate& candidate) const;

  // The candidate with the least estimated peak. Only pins make it exceed the host's memory.
  absl::StatusOr<Candidate> Smallest();
  // The smallest in replay of that one, of some with nearly its estimate, and with free regions.
  absl::StatusOr<Candidate> Shrink(Candidate smallest);

  // The fastest of a standard layout in any memory, with these regions and stages.
  absl::StatusOr<Candidate> With(Checkpoints checkpoints, std::vector<int> cuts,
                                 const Overlap& overlap);

  absl::StatusOr<Rehearsal> Rehearse(const Candidate& candidate) const;
  Plan MakePlan(const Candidate& candidate, Rehearsal rehearsal, int64_t budget) const;
  // Its cost over a bound, less 1. Nothing if the bound is 0.
  std::optional<double> Gap(const Candidate& candidate, double bound) const;

 private:
  ArrangementPlanner(const Workload& workload, const Workload::Part& part, Arrangement arrangement);

  absl::Status Fit(const Approach& approach, int64_t budget, Deadline& deadline, GoesOn goes_on,
                   const std::optional<Candidate>& earlier);
  absl::Status FitPipeline(const Approach& approach, int64_t budget, Deadline& deadline,
                           GoesOn goes_on, const std::optional<Candidate>& earlier);
  // The first trial of a search decides `joins_layers` for all, unless the solver's smallest needs
  // it to fit.
  absl::StatusOr<Candidate> EvaluateTrial(Candidate candidate, int64_t budget,
                                          std::optional<bool>& joins_layers,
                                          bool is_smallest = false);
  int64_t ExtraBytes(const Approach& approach, int mesh) const;
  double BoundFor(const Candidate& candidate, int64_t budget) const;
  bool overlaps_traffic() const { return workload_.options().cluster.device.overlaps_traffic(); }

  const Workload& workload_;
  const Workload::Part& part_;
  const Model& model_;
  const Arrangement arrangement_;
  Pins pins_;
  Space space_;
  Evaluator evaluator_;
  RegionSearch regions_{evaluator_};
};

inline int StagesOf(const Candidate& candidate) {
  return candidate.planner->arrangement().shape().stages;
}

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_JOINT_ARRANGEMENT_PLANNER_H_

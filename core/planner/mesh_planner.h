#ifndef MESHPLAN_CORE_PLANNER_MESH_PLANNER_H_
#define MESHPLAN_CORE_PLANNER_MESH_PLANNER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "core/checkpoint/flat.h"
#include "core/checkpoint/nested.h"
#include "core/cluster/timing.h"
#include "core/graph/runner.h"
#include "core/planner/aim.h"
#include "core/planner/lookahead.h"
#include "core/planner/memo.h"
#include "core/planner/plan.h"
#include "core/planner/space.h"
#include "core/planner/workload.h"
#include "core/solver/search.h"

namespace meshplan {

// Plans a model in one arrangement. Searches propose by their estimates, and each proposal is
// lowered and replayed. Only the replay says whether one fits and how long it takes.
//
// What a method finds does not depend on earlier calls. `Propose` is thread-safe.
class MeshPlanner {
 public:
  struct Candidate {
    MeshPlanner* planner = nullptr;
    Solution solution;
    // If set, these stand in place of the solution's keep modes.
    std::optional<Checkpoints> checkpoints;
    std::vector<int> cuts;      // As in a layout.
    bool joins_layers = false;  // Each layer's segments run as one.
    double traffic_weight = 1;  // Of the search that found the solution,
    double bound = 0;           // and its bound.
    bool is_free = false;       // It would choose the same in any larger budget.

    const Plan* replayed = nullptr;  // Only the fields that come from the replay.

    int64_t peak_bytes() const { return replayed->peak.total(); }
    double seconds() const { return replayed->step.total(); }
  };

  using GoesOn = absl::FunctionRef<bool(const Candidate&)>;

  // It refers to `workload`. With a standard layout, it has only the choices that this leaves.
  static absl::StatusOr<std::unique_ptr<MeshPlanner>> Make(Workload& workload,
                                                           Arrangement arrangement,
                                                           const StandardLayout* layout = nullptr);

  const Arrangement& arrangement() const { return arrangement_; }
  const Model& model() const { return model_; }

  // Chooses sharding, storage and keep modes together, with a second of parameter traffic counted
  // as `traffic_weight`. It returns each try at the budget, and ends when `goes_on` rejects one.
  absl::StatusOr<std::vector<Candidate>> Propose(double traffic_weight, int64_t budget,
                                                 Deadline deadline, GoesOn goes_on);
  // Replaces `best` if the candidate fits and is faster.
  void Offer(const Candidate& candidate, int64_t budget, std::optional<Candidate>& best) const;

  // Takes a few proposals and chooses their regions freely, unless there is a pipeline. It
  // replaces `best` if it finds a faster candidate within the budget.
  absl::Status Refine(int64_t budget, Deadline& deadline, Lookahead& lookahead,
                      std::optional<Candidate>& best);

  // A device that does not overlap waits for each unit of FSDP2. There this gives `best` one for
  // each layer, in place of one for each segment, if that fits.
  absl::Status JoinLayers(int64_t budget, Candidate& best);

  // The smallest in replay of some candidates that have about the least estimated peak. Only pins
  // make it exceed the host's memory.
  absl::StatusOr<Candidate> Smallest();

  // The fastest in any memory, with these regions and stages.
  absl::StatusOr<Candidate> With(Checkpoints checkpoints, std::vector<int> cuts);

  Plan MakePlan(const Candidate& candidate, int64_t budget) const;
  // Its cost over a bound, less 1. Nothing if the bound is 0.
  std::optional<double> Gap(const Candidate& candidate, double bound) const;

 private:
  // The searches for the regions of one layout.
  struct RegionSearches {
    RegionSearches(Tape recorded, double plain_seconds, int64_t fixed_peak)
        : tape(std::move(recorded)), seconds(plain_seconds), update_peak(fixed_peak) {}

    const Tape tape;
    const double seconds;  // Of a step without regions.
    const int64_t update_peak;
    FlatSearch flat{tape};
    NestedSearch nested{tape};
  };

  MeshPlanner(const Workload& workload, const Workload::Part& part, Arrangement arrangement);

  absl::Status Fit(double traffic_weight, int64_t budget, Deadline& deadline, GoesOn goes_on);
  absl::Status FitPipeline(double traffic_weight, int64_t budget, Deadline& deadline,
                           GoesOn goes_on);
  bool IsWorthRegions(const Candidate& seed, int64_t budget,
                      const std::optional<Candidate>& best) const;
  absl::StatusOr<std::optional<Candidate>> FitRegions(const Candidate& seed, int64_t budget,
                                                      Deadline deadline,
                                                      std::optional<Candidate> best);
  absl::Status AimRegions(const Candidate& seed, CheckpointSearch& search, int64_t budget,
                          Deadline& deadline, absl::FunctionRef<void(const Candidate&)> offer);
  absl::Status SpareFlop(int64_t budget, Deadline& deadline, Candidate& best);
  absl::StatusOr<RegionSearches*> SearchesFor(const Solution& solution);
  absl::StatusOr<Plan> Replayed(const Layout& layout) const;
  absl::StatusOr<Candidate> Evaluate(Candidate candidate);
  absl::StatusOr<Candidate> Evaluate(Candidate seed, const Recomputation& recomputation);
  static std::vector<int> KeyOf(const Solution& solution, const Checkpoints& checkpoints = {});
  bool Fits(const Candidate& candidate, int64_t budget) const;
  Layout LayoutOf(const Candidate& candidate) const;
  double PlainCost(const Candidate& candidate) const;
  double Cost(const Candidate& candidate) const;

  const Workload& workload_;
  const Workload::Part& part_;
  const Model& model_;
  Arrangement arrangement_;
  Pins pins_;
  Space space_;
  Optimizer optimizer_;
  Timing timing_;
  Runner& runner_;
  Memo<std::vector<int>, absl::StatusOr<Plan>> replayed_;  // By all choices and regions.
  // By all choices but the keep modes.
  Memo<std::vector<int>, absl::StatusOr<std::unique_ptr<RegionSearches>>> searches_;
};

using Candidate = MeshPlanner::Candidate;

// By more than rounding, so that this does not favour a more complex plan.
inline bool CanBeat(double seconds, const std::optional<Candidate>& best) {
  return !best || seconds < best->seconds() * (1 - kSignificant);
}
inline bool IsFaster(const std::optional<Candidate>& a, const std::optional<Candidate>& b) {
  return a && CanBeat(a->seconds(), b);
}

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_MESH_PLANNER_H_

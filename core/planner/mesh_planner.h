#ifndef MESHPLAN_CORE_PLANNER_MESH_PLANNER_H_
#define MESHPLAN_CORE_PLANNER_MESH_PLANNER_H_

#include <cstdint>
#include <map>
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
#include "core/planner/plan.h"
#include "core/planner/space.h"
#include "core/planner/workload.h"
#include "core/solver/search.h"

namespace meshplan {

// Plans a model in one arrangement. Searches propose by their estimates, and each proposal is
// lowered and replayed. Only the replay says whether one fits and how long it takes.
//
// What a method finds does not depend on earlier calls.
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

  // It refers to `workload`. With a standard layout, it has only the choices that this leaves.
  static absl::StatusOr<std::unique_ptr<MeshPlanner>> Make(Workload& workload,
                                                           Arrangement arrangement,
                                                           const StandardLayout* layout = nullptr);

  const Arrangement& arrangement() const { return arrangement_; }
  const Model& model() const { return model_; }

  // The search of one arrangement against the best of the others.
  struct Race {
    double rival_seconds = kInfinity;
    std::optional<Candidate> best;    // Within the budget.
    std::optional<Candidate> outrun;  // One so far behind the rival that the search stopped there.
  };

  // Chooses sharding, storage and keep modes together.
  absl::Status Improve(int64_t budget, Deadline& deadline, Race& race);
  // Takes a few such layouts and chooses their regions freely, unless there is a pipeline. It
  // replaces `best` if it finds a faster candidate within the budget.
  absl::Status Refine(int64_t budget, Deadline& deadline, std::optional<Candidate>& best);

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

  absl::Status Fit(double traffic_weight, int64_t budget, Deadline& deadline, Race& race);
  absl::Status FitPipeline(double traffic_weight, int64_t budget, Deadline& deadline, Race& race);
  absl::Status FitRegions(const Candidate& seed, int64_t budget, Deadline& deadline,
                          std::optional<Candidate>& best);
  absl::Status AimRegions(const Candidate& seed, CheckpointSearch& search, int64_t budget,
                          Deadline& deadline, absl::FunctionRef<void(const Candidate&)> offer);
  absl::Status SpareFlop(int64_t budget, Deadline& deadline, Candidate& best);
  absl::StatusOr<RegionSearches*> SearchesFor(const Solution& solution);
  absl::StatusOr<Candidate> Evaluate(Candidate candidate);
  absl::StatusOr<Candidate> Evaluate(Candidate seed, const Recomputation& recomputation);
  bool Fits(const Candidate& candidate, int64_t budget) const;
  void Offer(const Candidate& candidate, int64_t budget, std::optional<Candidate>& best) const;
  bool Enter(const Candidate& candidate, int64_t budget, Race& race) const;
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
  std::map<std::vector<int>, Plan> replayed_;            // By all choices and regions.
  std::map<std::vector<int>, RegionSearches> searches_;  // By all choices but the keep modes.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_MESH_PLANNER_H_

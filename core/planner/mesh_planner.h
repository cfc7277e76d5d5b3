#ifndef MESHPLAN_CORE_PLANNER_MESH_PLANNER_H_
#define MESHPLAN_CORE_PLANNER_MESH_PLANNER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "core/cluster/timing.h"
#include "core/graph/runner.h"
#include "core/planner/plan.h"
#include "core/planner/space.h"
#include "core/solver/search.h"

namespace meshplan {

// The end of the search's time. It remembers whether any work was left out for it.
class Deadline {
 public:
  explicit Deadline(absl::Duration limit) : end_(absl::Now() + limit) {}

  bool Check() { return passed_ = passed_ || absl::Now() >= end_; }
  bool passed() const { return passed_; }

 private:
  absl::Time end_;
  bool passed_ = false;
};

// Plans a model on one mesh. The search proposes solutions by its estimates, and each is lowered
// and replayed. Only the replay says whether one fits and how long it takes.
class MeshPlanner {
 public:
  // What the replay of a solution showed.
  struct Outcome {
    MemoryByKind peak;
    TimeByKind step;
    TimeByOrigin step_by_origin;
    std::vector<Graph> unmeasured;
  };

  struct Candidate : Outcome {
    const MeshPlanner* planner = nullptr;
    Solution solution;
    double gap = 0;
  };

  // It refers to `model` and `runner`.
  MeshPlanner(const Model& model, Space space, Optimizer optimizer, Timing timing, Runner& runner);

  // Replaces `best` if this mesh has a faster candidate within the budget. What it finds does not
  // depend on earlier calls.
  absl::Status Improve(int64_t budget, Deadline& deadline, std::optional<Candidate>& best);

  // The smallest in replay of some solutions that have about the least estimated peak.
  absl::StatusOr<Candidate> Smallest();

  Plan MakePlan(const Candidate& candidate) const;

 private:
  absl::Status Fit(double traffic_weight, int64_t budget, Deadline& deadline,
                   std::optional<Candidate>& best);
  absl::StatusOr<Candidate> Evaluate(Solution solution);

  const Model& model_;
  Space space_;
  Optimizer optimizer_;
  Timing timing_;
  Runner& runner_;
  std::map<std::vector<int>, Outcome> replayed_;  // By all choices.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_MESH_PLANNER_H_

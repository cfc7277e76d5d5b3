// Lowers and replays candidates, each distinct one once.

#ifndef MESHPLAN_CORE_PLANNER_JOINT_EVALUATOR_H_
#define MESHPLAN_CORE_PLANNER_JOINT_EVALUATOR_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/memo.h"
#include "core/cluster/timing.h"
#include "core/lowering/lowering.h"
#include "core/planner/constraints/pins.h"
#include "core/planner/joint/candidate.h"
#include "core/planner/space/space.h"
#include "core/recompute/tape.h"
#include "core/runner/runner.h"

namespace meshplan {

// Equal for equal choices and regions. It leaves out the keep modes.
std::vector<int> ChoicesKey(const Solution& solution, const Checkpoints& checkpoints = {});

// A step of one layout without regions.
struct PlainStep {
  Tape tape;
  double seconds = 0;
  int64_t update_peak_bytes = 0;
};

// Tells what the candidates of one arrangement cost. Searches propose them by estimates, but only
// the replay says whether one fits and how long it takes. Thread-safe.
class Evaluator {
 public:
  // It refers to all but the timing.
  Evaluator(const Model& model, const Pins& pins, const Space& space, const PlanOptions& options,
            Timing timing, Runner& runner)
      : model_(model),
        pins_(pins),
        space_(space),
        options_(options),
        timing_(std::move(timing)),
        runner_(runner) {}

  const Model& model() const { return model_; }
  const Problem& problem() const { return space_.problem; }

  const PipelineSchedule& ScheduleOf(const Approach& approach) const {
    return approach.schedule != nullptr ? *approach.schedule : options_.first_schedule();
  }
  Layout LayoutOf(const Candidate& candidate) const;

  // Lowers and replays it, unless it has done so with an equal one. The result points into this.
  absl::StatusOr<Candidate> Evaluate(Candidate candidate);

  absl::StatusOr<PlainStep> Record(const Solution& solution) const;

  // In the joint search's estimates: with the first keep mode of each segment, and as it is.
  double EstimatedPlainSeconds(const Candidate& candidate) const;
  double EstimatedSeconds(const Candidate& candidate) const;

 private:
  absl::StatusOr<Prediction> Replayed(const Layout& layout) const;

  const Model& model_;
  const Pins& pins_;
  const Space& space_;
  const PlanOptions& options_;
  const Timing timing_;
  Runner& runner_;
  Memo<std::vector<int>, absl::StatusOr<Prediction>> replayed_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_JOINT_EVALUATOR_H_

#include "core/planner/mesh_planner.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/graph/status.h"
#include "core/planner/blocks.h"
#include "core/planner/node_plans.h"
#include "core/planner/step_time.h"
#include "core/sharding/lowering.h"

namespace meshplan {
namespace {

constexpr int kMaxRounds = 6;

// A later candidate must be faster by this share, so that rounding does not favour a more complex
// mesh, and so that no more time goes into a gain which the time model cannot see.
constexpr double kSignificant = 1e-3;

bool CanBeat(double seconds, const std::optional<MeshPlanner::Candidate>& best) {
  return !best || seconds < best->step.total() * (1 - kSignificant);
}

}  // namespace

MeshPlanner::MeshPlanner(const Model& model, Space space, Optimizer optimizer, Timing timing,
                         Runner& runner)
    : model_(model),
      space_(std::move(space)),
      optimizer_(optimizer),
      timing_(std::move(timing)),
      runner_(runner) {}

absl::StatusOr<MeshPlanner::Candidate> MeshPlanner::Evaluate(Solution solution) {
  std::vector<int> key;
  for (const Choice& choice : solution.choices) {
    key.push_back(choice.variant);
    key.insert(key.end(), choice.values.begin(), choice.values.end());
  }
  auto found = replayed_.find(key);
  if (found == replayed_.end()) {
    const Program program = Lower(model_, LayoutOf(space_, solution, model_));
    ASSIGN_OR_RETURN(Replay replay, runner_.ReplayProgram(program, optimizer_));
    Outcome outcome{replay.peak, StepTime(program, replay, optimizer_, timing_),
                    StepOrigins(replay, timing_), std::move(replay.unmeasured)};
    found = replayed_.try_emplace(std::move(key), std::move(outcome)).first;
  }
  return Candidate{found->second, this, std::move(solution)};
}

absl::StatusOr<MeshPlanner::Candidate> MeshPlanner::Smallest() {
  Search search(space_.problem, 1);
  ASSIGN_OR_RETURN(Candidate smallest, Evaluate(search.Smallest()));
  const double estimate = smallest.solution.peak_bytes;
  for (double factor : {1.01, 1.03, 1.08, 1.2}) {  // Estimates can be off by this much.
    ASSIGN_OR_RETURN(Candidate other, Evaluate(*search.Fastest(estimate * factor).solution));
    if (other.peak.total() <= smallest.peak.total()) smallest = std::move(other);
  }
  return smallest;
}

// Overlap does not add up over choices, so the search runs with traffic as if all of it were hidden
// and as if none were.
absl::Status MeshPlanner::Improve(int64_t budget, Deadline& deadline,
                                  std::optional<Candidate>& best) {
  if (OverlapsTraffic(timing_.device())) RETURN_IF_ERROR(Fit(kOverlapLoss, budget, deadline, best));
  return Fit(1, budget, deadline, best);
}

// The search's estimate of a peak is off by an amount that is much the same for similar solutions.
// So each round moves the search's budget by the last replay's difference, down or up.
absl::Status MeshPlanner::Fit(double traffic_weight, int64_t budget, Deadline& deadline,
                              std::optional<Candidate>& best) {
  if (deadline.Check()) return absl::OkStatus();
  Search search(space_.problem, traffic_weight);
  double allowed = budget - space_.fixed_bytes;
  Search::Result result = search.Fastest(allowed);
  const double bound = result.bound;
  // The most that the search was allowed with success, and the least estimate that failed.
  double fits = 0, fails = std::numeric_limits<double>::infinity();
  for (int round = 1;; ++round) {
    Solution solution = result.solution ? *std::move(result.solution) : search.Smallest();
    const double estimate = solution.peak_bytes;
    ASSIGN_OR_RETURN(Candidate candidate, Evaluate(std::move(solution)));
    const double room = budget - candidate.peak.total();
    if (room >= 0) {
      fits = std::max({fits, estimate, allowed});
      candidate.gap = bound > 0 ? std::max(candidate.solution.seconds / bound - 1, 0.0) : 0;
      if (CanBeat(candidate.step.total(), best)) best = std::move(candidate);
    } else {
      fails = std::min(fails, estimate);
    }
    const bool done = room >= 0 ? estimate + room <= fits * (1 + kSignificant) : !result.solution;
    if (done || fails <= fits * (1 + kSignificant) || round == kMaxRounds || deadline.Check())
      break;
    allowed = estimate + room;
    if (allowed <= fits || allowed >= fails) allowed = (fits + fails) / 2;
    result = search.Fastest(allowed);
  }
  return absl::OkStatus();
}

Plan MeshPlanner::MakePlan(const Candidate& candidate) const {
  const Layout layout = LayoutOf(space_, candidate.solution, model_);
  Plan plan{.peak = candidate.peak,
            .step = candidate.step,
            .step_by_origin = candidate.step_by_origin,
            .gap = candidate.gap,
            .warnings = MissingRuleWarnings(model_),
            .nodes = NodePlans(model_, layout, runner_),
            .program = Lower(model_, layout),
            .unmeasured = candidate.unmeasured};
  std::vector<KeepMode> keep;
  for (size_t stage = 0; stage < space_.problem.stages.size(); ++stage) {
    const SegmentSpace& segment = space_.segments[space_.problem.stages[stage]];
    keep.push_back(segment.keepings[candidate.solution.choices[stage].variant].mode);
  }
  plan.blocks = Blocks(model_, layout, keep, plan.program);
  return plan;
}

}  // namespace meshplan

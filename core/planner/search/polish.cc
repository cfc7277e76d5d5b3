#include "core/planner/search/polish.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "core/base/status.h"
#include "core/planner/space/arrangements.h"

namespace meshplan {
namespace {

class Polisher {
 public:
  Polisher(const Workload& workload, int64_t budget, Deadline& deadline, Candidate& best)
      : workload_(workload), budget_(budget), deadline_(deadline), best_(best) {}

  // A device that does not overlap waits for each unit of FSDP2, so fewer are faster.
  absl::Status JoinLayers() {
    if (step().parameter_traffic_seconds == 0) return absl::OkStatus();
    Candidate joined = best_;
    joined.joins_layers = true;
    ASSIGN_OR_RETURN(joined, best_.planner->Evaluate(std::move(joined)));
    if (joined.Fits(budget_) && joined.seconds() < best_.seconds()) best_ = std::move(joined);
    return absl::OkStatus();
  }

  absl::Status TrySchedule(const PipelineSchedule& schedule, ArrangementPlanners& planners) {
    const std::optional<Residence>& residence = workload_.options().residence;
    Arrangement arrangement = best_.planner->arrangement();
    if (schedule.folds) arrangement.interleave = 2;
    if (!Counts(step().pipeline_seconds) || (residence && residence->folds != schedule.folds) ||
        !PipelineObstacle(workload_, arrangement, &schedule).empty())
      return absl::OkStatus();
    Approach approach = best_.approach;
    approach.schedule = &schedule;
    if (!schedule.folds) return TryAsItIs(approach);
    // Its stages lie on other meshes, so nothing of the solution carries over.
    ASSIGN_OR_RETURN(ArrangementPlanner* const planner, planners.PlannerOf(arrangement));
    return planner == nullptr ? absl::OkStatus() : SearchAgain(*planner, approach);
  }

  // Raises one setting for as long as that gains. `hideable` says how much it could at best.
  Gain TryOverlap(std::string_view name, int Overlap::* setting, absl::Span<const int> values,
                  absl::FunctionRef<double()> hideable) {
    const double before = best_.seconds();
    for (int value : values) {
      if (!Counts(hideable())) break;
      Approach approach = best_.approach;
      approach.overlap.*setting = value;
      // The search has traced no slice, and an op may refuse one.
      TryAsItIs(approach).IgnoreError();
      if (best_.approach.overlap.*setting != value) break;
    }
    return {name, true, before - best_.seconds()};
  }

 private:
  const TimeByKind& step() const { return best_.replayed->step; }

  // A smaller gain is within the predictions' error, and is not worth a less plain program.
  bool Counts(double gain) const { return gain > kTuning.equal_time_share * best_.seconds(); }

  // With the same choices, or if it gains but needs more memory, with new ones.
  absl::Status TryAsItIs(const Approach& approach) {
    Candidate same = best_;
    same.approach = approach;
    ASSIGN_OR_RETURN(same, best_.planner->Evaluate(std::move(same)));
    if (!Counts(best_.seconds() - same.seconds())) return absl::OkStatus();
    if (!same.Fits(budget_)) return SearchAgain(*best_.planner, approach);
    best_ = std::move(same);
    return absl::OkStatus();
  }

  absl::Status SearchAgain(ArrangementPlanner& planner, const Approach& approach) {
    if (deadline_.CheckOptional()) return absl::OkStatus();
    const double most_seconds = best_.seconds() * (1 - kTuning.equal_time_share);
    const auto offer = [&](const Candidate& other) {
      if (other.seconds() >= std::min(most_seconds, best_.seconds())) return false;
      if (other.Fits(budget_)) best_ = other;
      return true;  // Otherwise it would be slower still in less memory.
    };
    RETURN_IF_ERROR(planner.Propose(approach, budget_, deadline_, offer).status());
    deadline_.Check();  // The search has only a copy of it.
    return absl::OkStatus();
  }

  const Workload& workload_;
  const int64_t budget_;
  Deadline& deadline_;
  Candidate& best_;
};

// Twice the slices hide at most half of what still shows.
double HideableBySlices(const Candidate& candidate) {
  return (1 - kOverlapLoss) * candidate.replayed->step.collective_seconds / 2;
}

absl::StatusOr<std::vector<Gain>> PolishOne(const Workload& workload, ArrangementPlanners& planners,
                                            int64_t budget, Deadline& deadline, Candidate& best,
                                            const std::optional<Candidate>& roomier) {
  const bool is_known = roomier && roomier->planner == best.planner;
  Polisher polisher(workload, budget, deadline, best);
  const bool overlaps = workload.options().cluster.device.overlaps_traffic();
  if (!overlaps) RETURN_IF_ERROR(polisher.JoinLayers());
  for (const PipelineSchedule& schedule : Schedules()) {
    if (is_known && &schedule != roomier->approach.schedule) continue;
    if (schedule.is_searched && workload.options().schedule == nullptr)
      RETURN_IF_ERROR(polisher.TrySchedule(schedule, planners));
  }
  if (!overlaps) return std::vector<Gain>();
  const auto of_collectives = [&] { return HideableBySlices(best); };
  const auto of_parameters = [&] { return best.planner->AvoidableTrafficSeconds(best); };
  const auto values = [&](int Overlap::* setting, absl::Span<const int> all) {
    if (!is_known) return all;
    const auto found = std::ranges::find(all, roomier->approach.overlap.*setting);
    return all.subspan(found - all.begin(), 1);
  };
  std::vector<Gain> gains = {
      polisher.TryOverlap("overlap", &Overlap::slices,
                          values(&Overlap::slices, kTuning.slice_counts), of_collectives),
      polisher.TryOverlap("prefetch", &Overlap::prefetch_depth,
                          values(&Overlap::prefetch_depth, kTuning.prefetch_depths),
                          of_parameters)};
  std::erase_if(gains, [](const Gain& gain) { return gain.seconds <= 0; });
  return gains;
}

}  // namespace

absl::StatusOr<std::vector<Gain>> Polish(const Workload& workload, ArrangementPlanners& planners,
                                         int64_t budget, Deadline& deadline,
                                         ArrangementResults& results,
                                         const std::optional<Candidate>& roomier) {
  Candidate& best = *results.best;
  ASSIGN_OR_RETURN(std::vector<Gain> gains,
                   PolishOne(workload, planners, budget, deadline, best, roomier));
  if (!workload.options().cluster.device.overlaps_traffic()) return gains;
  // Whether slices can be cut depends on the sharding, so they may help a rival and not the winner.
  std::vector<Candidate> rivals;
  for (const SearchedArrangement& other : results.arrangements) {
    if (other.best && other.best->planner != best.planner) rivals.push_back(*other.best);
  }
  const auto least = [](const Candidate& x) { return x.seconds() - HideableBySlices(x); };
  std::ranges::stable_sort(rivals, {}, least);
  double fastest = best.seconds();
  for (const Candidate& rival : rivals) fastest = std::min(fastest, rival.seconds());
  const auto seconds_to_win = [&](const Candidate& rival) {
    return StagesOf(rival) < StagesOf(best) ? fastest * (1 + kTuning.equal_time_share)
                                            : best.seconds() * (1 - kTuning.equal_time_share);
  };
  for (int polished = 0; Candidate& rival : rivals) {
    if (least(rival) >= seconds_to_win(rival)) continue;
    if (polished++ == kTuning.max_polished_rivals || deadline.CheckOptional()) break;
    ASSIGN_OR_RETURN(std::vector<Gain> own,
                     PolishOne(workload, planners, budget, deadline, rival, roomier));
    if (rival.seconds() >= seconds_to_win(rival)) continue;
    fastest = std::min(fastest, rival.seconds());
    best = std::move(rival);
    gains = std::move(own);
  }
  return gains;
}

}  // namespace meshplan

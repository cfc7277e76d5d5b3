#include "core/planner/joint/evaluator.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/base/status.h"
#include "core/model/layers.h"
#include "core/planner/cost/prediction.h"
#include "core/planner/cost/step_time.h"
#include "core/planner/space/layout_tape.h"

namespace meshplan {
namespace {

// Makes one region of two that meet between joined segments, since a region's border would part
// those again.
void JoinRegions(const Model& model, Layout& layout) {
  std::map<NodeId, NodeId> borders;  // From the end of a segment to the begin of the next.
  for (int segment : layout.joined) {
    if (std::ranges::binary_search(layout.cuts, segment)) continue;
    borders[model.partition.segments[segment - 1].nodes.back() + 1] =
        model.partition.segments[segment].nodes.front();
  }
  std::vector<Region>& joined = layout.checkpoints.regions;
  for (const Region& region : std::exchange(joined, {})) {
    const auto border = joined.empty() ? borders.end() : borders.find(joined.back().end);
    if (border != borders.end() && border->second == region.begin &&
        joined.back().recompute == region.recompute && joined.back().offload == region.offload) {
      joined.back().end = region.end;
    } else {
      joined.push_back(region);
    }
  }
}

}  // namespace

std::vector<int> ChoicesKey(const Solution& solution, const Checkpoints& checkpoints) {
  std::vector<int> key;
  for (const Choice& choice : solution.choices) {
    key.insert(key.end(), choice.values.begin(), choice.values.end());
  }
  for (const auto& [begin, end, recompute, offload] : checkpoints.regions) {
    key.insert(key.end(), {-1, begin, end, recompute, offload});
  }
  key.insert(key.end(), checkpoints.keep.begin(), checkpoints.keep.end());
  return key;
}

Layout Evaluator::LayoutOf(const Candidate& candidate) const {
  Layout layout = meshplan::LayoutOf(space_, candidate.solution, model_);
  if (candidate.checkpoints) layout.checkpoints = *candidate.checkpoints;
  layout.cuts = candidate.cuts;
  layout.idle_bytes = pins_.idle_bytes;
  layout.overlaps_offload = timing_.device().overlaps_traffic();
  layout.meshes = static_cast<int>(timing_.cluster().devices() / DevicesOf(layout.mesh));
  layout.schedule = &ScheduleOf(candidate.approach);
  layout.overlap = candidate.approach.overlap;
  if (candidate.joins_layers) layout.joined = InsideLayers(model_);
  if (!candidate.checkpoints) JoinRegions(model_, layout);
  return layout;
}

absl::StatusOr<Prediction> Evaluator::Replayed(const Layout& layout) const {
  const Program program = Lower(model_, layout);
  ASSIGN_OR_RETURN(Replay replay, runner_.ReplayProgram(program, options_.optimizer));
  return Predict(program, std::move(replay), options_.optimizer, timing_);
}

absl::StatusOr<Candidate> Evaluator::Evaluate(Candidate candidate) {
  const Layout layout = LayoutOf(candidate);
  std::vector<int> key = ChoicesKey(candidate.solution, layout.checkpoints);
  key.insert(key.end(), layout.cuts.begin(), layout.cuts.end());
  key.insert(key.end(),
             {candidate.joins_layers, layout.overlap.slices, layout.overlap.prefetch_depth});
  key.push_back(static_cast<int>(layout.schedule - Schedules().data()));
  const absl::StatusOr<Prediction>& replayed = replayed_.Get(key, [&] { return Replayed(layout); });
  RETURN_IF_ERROR(replayed.status());
  candidate.replayed = &*replayed;
  candidate.host_excess_bytes =
      std::max<int64_t>(replayed->host_bytes - HostBudget(timing_.cluster()), 0);
  return candidate;
}

absl::StatusOr<PlainStep> Evaluator::Record(const Solution& solution) const {
  const Layout layout = LayoutOf({.solution = solution, .checkpoints = Checkpoints()});
  const Program program = Lower(model_, layout);
  ASSIGN_OR_RETURN(const Recording recording, runner_.RecordProgram(program, options_.optimizer));
  const TimedActions timed = TimeActions(program, recording.replay, options_.optimizer, timing_);
  return PlainStep{TapeOf(model_, layout, pins_, recording, timing_),
                   TimeStep(program.schedule, timed).by_kind.total(),
                   recording.replay.update_peak.total()};
}

double Evaluator::EstimatedPlainSeconds(const Candidate& candidate) const {
  std::vector<Choice> choices;
  for (int index : space_.problem.stages) {
    const Assignment& values = candidate.solution.choices[choices.size()].values;
    choices.push_back(MakeChoice(space_.problem.subproblems[index], 0, values));
  }
  return Solution(std::move(choices), candidate.approach.traffic_weight).seconds;
}

double Evaluator::EstimatedSeconds(const Candidate& candidate) const {
  if (!candidate.checkpoints) return candidate.solution.seconds;
  const TimeByKind& step = candidate.replayed->step;
  return EstimatedPlainSeconds(candidate) + step.recompute_seconds + step.offload_seconds;
}

}  // namespace meshplan

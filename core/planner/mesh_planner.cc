#include "core/planner/mesh_planner.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "absl/memory/memory.h"
#include "core/checkpoint/sequence.h"
#include "core/graph/status.h"
#include "core/planner/arrangements.h"
#include "core/planner/blocks.h"
#include "core/planner/layout_tape.h"
#include "core/planner/node_plans.h"
#include "core/planner/step_time.h"
#include "core/sharding/lowering.h"
#include "core/solver/pipeline.h"

namespace meshplan {

std::vector<int> MeshPlanner::KeyOf(const Solution& solution, const Checkpoints& checkpoints) {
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

MeshPlanner::MeshPlanner(const Workload& workload, const Workload::Part& part,
                         Arrangement arrangement)
    : workload_(workload),
      part_(part),
      model_(part.model),
      arrangement_(std::move(arrangement)),
      pins_(part.pins),
      optimizer_(workload.options().optimizer),
      timing_(workload.TimingOn(arrangement_.mesh)),
      runner_(workload.runner()) {}

absl::StatusOr<std::unique_ptr<MeshPlanner>> MeshPlanner::Make(Workload& workload,
                                                               Arrangement arrangement,
                                                               const StandardLayout* layout) {
  ASSIGN_OR_RETURN(const Workload::Part* const part, workload.PartOf(arrangement.micro_batches));
  auto planner = absl::WrapUnique(new MeshPlanner(workload, *part, std::move(arrangement)));
  if (layout != nullptr) planner->pins_.roles.emplace(*layout, part->model, part->rows);
  ASSIGN_OR_RETURN(planner->space_, MakeSpace(part->model, planner->pins_, planner->optimizer_,
                                              planner->timing_, workload.runner()));
  return planner;
}

Layout MeshPlanner::LayoutOf(const Candidate& candidate) const {
  Layout layout = meshplan::LayoutOf(space_, candidate.solution, model_);
  if (candidate.checkpoints) layout.checkpoints = *candidate.checkpoints;
  layout.cuts = candidate.cuts;
  layout.meshes = arrangement_.meshes;
  if (candidate.joins_layers) layout.joined = InsideLayers(model_);
  return layout;
}

absl::StatusOr<Plan> MeshPlanner::Replayed(const Layout& layout) const {
  const Program program = Lower(model_, layout);
  ASSIGN_OR_RETURN(Replay replay, runner_.ReplayProgram(program, optimizer_));
  absl::StatusOr<Plan> plan(std::in_place);
  plan->peak = replay.peak;
  plan->step = StepTime(program, replay, optimizer_, timing_);
  plan->step_by_origin = StepOrigins(program, replay, timing_);
  plan->timeline = Timeline(replay, plan->step, timing_);
  plan->host_bytes = replay.offloaded_bytes;
  plan->recompute_flop = RecomputeFlop(program, replay);
  plan->stages = StageSummaries(program, replay, timing_);
  plan->unmeasured = std::move(replay.unmeasured);
  return plan;
}

absl::StatusOr<Candidate> MeshPlanner::Evaluate(Candidate candidate) {
  const Layout layout = LayoutOf(candidate);
  std::vector<int> key = KeyOf(candidate.solution, layout.checkpoints);
  key.insert(key.end(), layout.cuts.begin(), layout.cuts.end());
  key.push_back(candidate.joins_layers);
  const absl::StatusOr<Plan>& replayed = replayed_.Get(key, [&] { return Replayed(layout); });
  RETURN_IF_ERROR(replayed.status());
  candidate.planner = this;
  candidate.replayed = &*replayed;
  return candidate;
}

absl::StatusOr<Candidate> MeshPlanner::Evaluate(Candidate seed,
                                                const Recomputation& recomputation) {
  seed.checkpoints = ByNode(recomputation.checkpoints, model_);
  return Evaluate(std::move(seed));
}

bool MeshPlanner::Fits(const Candidate& candidate, int64_t budget) const {
  return candidate.peak_bytes() <= budget &&
         candidate.replayed->host_bytes <= HostBudget(timing_.cluster());
}

void MeshPlanner::Offer(const Candidate& candidate, int64_t budget,
                        std::optional<Candidate>& best) const {
  if (Fits(candidate, budget) && CanBeat(candidate.seconds(), best)) best = candidate;
}

absl::StatusOr<std::vector<Candidate>> MeshPlanner::Propose(double traffic_weight, int64_t budget,
                                                            Deadline deadline, GoesOn goes_on) {
  std::vector<Candidate> tries;
  if (deadline.Check()) return tries;
  const auto note = [&](const Candidate& candidate) {
    return goes_on(tries.emplace_back(candidate));
  };
  RETURN_IF_ERROR(arrangement_.meshes == 1 ? Fit(traffic_weight, budget, deadline, note)
                                           : FitPipeline(traffic_weight, budget, deadline, note));
  return tries;
}

absl::Status MeshPlanner::Fit(double traffic_weight, int64_t budget, Deadline& deadline,
                              GoesOn goes_on) {
  Search search(space_.problem, traffic_weight);
  std::optional<double> bound;
  const auto shoot = [&](double allowed) -> absl::StatusOr<std::optional<Shot>> {
    const Search::Result result = search.Fastest(allowed);
    bound = bound.value_or(result.bound);
    ASSIGN_OR_RETURN(const Candidate candidate,
                     Evaluate({.solution = result.solution ? *result.solution : search.Smallest(),
                               .traffic_weight = traffic_weight,
                               .bound = *bound,
                               .is_free = allowed >= search.free_peak_bytes()}));
    if (!goes_on(candidate)) return std::nullopt;
    return Shot{candidate.solution.peak_bytes, candidate.peak_bytes(), !result.solution};
  };
  return Aim(budget, budget - space_.fixed_bytes, deadline, shoot);
}

// Each mesh's estimate is off by its own amount, so each is aimed by itself.
absl::Status MeshPlanner::FitPipeline(double traffic_weight, int64_t budget, Deadline& deadline,
                                      GoesOn goes_on) {
  constexpr int kMaxPipelineRounds = 4;
  std::vector<double> allowed(arrangement_.meshes, budget - space_.fixed_bytes);
  const PipelineSearch search(space_.problem, traffic_weight, InFlight(arrangement_),
                              arrangement_.interleave, allowed.front());
  for (int round = 0; round < kMaxPipelineRounds && !deadline.Check(); ++round) {
    const std::optional<PipelineSearch::Result> result = search.Fastest(allowed);
    if (!result) break;
    ASSIGN_OR_RETURN(const Candidate candidate, Evaluate({.solution = result->solution,
                                                          .cuts = search.cuts(),
                                                          .traffic_weight = traffic_weight}));
    if (!goes_on(candidate) || (round > 0 && Fits(candidate, budget))) break;
    for (size_t mesh = 0; mesh < allowed.size(); ++mesh) {
      const double room = budget - candidate.replayed->stages[mesh].peak_bytes;
      allowed[mesh] = result->peak_bytes[mesh] + (room < 0 ? room * (1 + round) : room);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Candidate> MeshPlanner::With(Checkpoints checkpoints, std::vector<int> cuts) {
  return Evaluate({.solution = *Search(space_.problem, 1).Fastest(kInfinity).solution,
                   .checkpoints = std::move(checkpoints),
                   .cuts = std::move(cuts),
                   .joins_layers = !OverlapsTraffic(timing_.device())});
}

absl::Status MeshPlanner::JoinLayers(int64_t budget, Candidate& best) {
  if (OverlapsTraffic(timing_.device()) || best.replayed->step.parameter_traffic_seconds == 0)
    return absl::OkStatus();
  Candidate joined = best;
  joined.joins_layers = true;
  ASSIGN_OR_RETURN(joined, Evaluate(std::move(joined)));
  if (Fits(joined, budget) && joined.seconds() < best.seconds()) best = std::move(joined);
  return absl::OkStatus();
}

// In the joint search's estimates: with the first keep mode of each segment, and as it is.
double MeshPlanner::PlainCost(const Candidate& candidate) const {
  std::vector<Choice> choices;
  for (int index : space_.problem.stages) {
    const Assignment& values = candidate.solution.choices[choices.size()].values;
    choices.push_back(MakeChoice(space_.problem.subproblems[index], 0, values));
  }
  return Solution(std::move(choices), candidate.traffic_weight).seconds;
}

double MeshPlanner::Cost(const Candidate& candidate) const {
  if (!candidate.checkpoints) return candidate.solution.seconds;
  const TimeByKind& step = candidate.replayed->step;
  return PlainCost(candidate) + step.recompute_seconds + step.offload_seconds;
}

absl::StatusOr<Candidate> MeshPlanner::Smallest() {
  const auto size = [&](const Candidate& candidate) {
    const int64_t excess = candidate.replayed->host_bytes - HostBudget(timing_.cluster());
    return std::tuple(std::max<int64_t>(excess, 0), candidate.peak_bytes(), candidate.seconds());
  };
  Search search(space_.problem, 1);
  ASSIGN_OR_RETURN(Candidate smallest, Evaluate({.solution = search.Smallest()}));
  const auto take = [&](const absl::StatusOr<Candidate>& other) {
    if (other.ok() && size(*other) < size(smallest)) smallest = *other;
    return other.status();
  };
  const double estimate = smallest.solution.peak_bytes;
  for (double factor : {1.01, 1.03, 1.08, 1.2}) {  // Estimates can be off by this much.
    RETURN_IF_ERROR(take(Evaluate({.solution = *search.Fastest(estimate * factor).solution})));
  }
  ASSIGN_OR_RETURN(RegionSearches* const searches, SearchesFor(smallest.solution));
  for (const auto& found : {searches->flat.Smallest(), searches->nested.Smallest()}) {
    if (found) RETURN_IF_ERROR(take(Evaluate(smallest, *found)));
  }
  return smallest;
}

Plan MeshPlanner::MakePlan(const Candidate& candidate, int64_t budget) const {
  Layout layout = LayoutOf(candidate);
  Plan plan = *candidate.replayed;
  plan.memory_budget = budget;
  plan.program = Lower(model_, layout);
  workload_.Complete(part_, layout, plan);
  layout.joined.clear();  // Blocks describe the model's segments.
  plan.blocks =
      Blocks(model_, layout, pins_, candidate.joins_layers ? Lower(model_, layout) : plan.program);
  plan.nodes = NodePlans(model_, layout, runner_);
  const std::vector<std::string> modules = SegmentModules(model_, plan.program);
  for (Period& period : plan.timeline) {
    if (period.pass == Period::kForward || period.pass == Period::kBackward) {
      period.module = modules[period.segment];
    }
  }
  for (size_t i = 0; i < plan.stages.size(); ++i) {
    plan.stages[i].first_module = modules[plan.program.stages[i].begin];
    plan.stages[i].last_module = modules[plan.program.stages[i].end - 1];
  }
  plan.sequence = SequenceOf(plan.program.regions, static_cast<int>(modules.size())).ToString();

  if (pins_.roles) return plan;  // Nothing is left to search.
  double bound = candidate.bound;
  if (candidate.checkpoints || bound == 0) {
    Search search(space_.relaxed, candidate.traffic_weight);
    bound = search.Fastest(1.0 * (budget - space_.fixed_bytes) * arrangement_.meshes).bound;
    if (std::isinf(bound)) bound = search.Fastest(bound).bound;
  }
  plan.gap = Gap(candidate, bound).value_or(0);
  return plan;
}

std::optional<double> MeshPlanner::Gap(const Candidate& candidate, double bound) const {
  if (bound <= 0) return std::nullopt;
  return std::max(Cost(candidate) / bound - 1, 0.0);
}

}  // namespace meshplan

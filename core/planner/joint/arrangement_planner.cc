#include "core/planner/joint/arrangement_planner.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "absl/memory/memory.h"
#include "core/base/status.h"
#include "core/graph/validate.h"
#include "core/lowering/lowering.h"
#include "core/planner/cost/prediction.h"
#include "core/planner/explain/blocks.h"
#include "core/planner/explain/gains.h"
#include "core/planner/explain/node_plans.h"
#include "core/planner/joint/budget_trials.h"
#include "core/planner/space/arrangements.h"
#include "core/recompute/sequence.h"
#include "core/solver/pipeline.h"
#include "core/solver/search.h"

namespace meshplan {
namespace {

std::vector<double> InFlightByMesh(const PipelineSchedule& schedule,
                                   const Arrangement& arrangement) {
  std::vector<double> counts(arrangement.meshes);
  for (int mesh = 0; mesh < arrangement.meshes; ++mesh)
    counts[mesh] = InFlight(schedule, arrangement, mesh);
  return counts;
}

Route RouteOf(const PipelineSchedule& schedule, const Arrangement& arrangement) {
  Route route(arrangement.shape().stages);
  for (int stage = 0; stage < route.size(); ++stage)
    route[stage] = MeshOfStage(stage, arrangement.meshes, schedule.folds);
  return route;
}

// Whether its cuts and choices are about as good in other budgets as in those that it has met.
bool SuitsBudgets(const PipelineSearch& search, absl::Span<const double> met,
                  absl::Span<const double> other) {
  const std::optional<PipelineSearch::Result> before = search.Fastest(met),
                                              now = search.Fastest(other);
  return now && (!before || now->seconds < before->seconds * (1 + kTuning.equal_time_share));
}

std::optional<bool> JoinsLayers(const std::optional<Candidate>& candidate) {
  return candidate ? std::optional(candidate->joins_layers) : std::nullopt;
}

}  // namespace

ArrangementPlanner::ArrangementPlanner(const Workload& workload, const Workload::Part& part,
                                       Arrangement arrangement)
    : workload_(workload),
      part_(part),
      model_(part.model),
      arrangement_(std::move(arrangement)),
      pins_(part.pins),
      evaluator_(model_, pins_, space_, workload.options(), workload.TimingOn(arrangement_),
                 workload.runner()) {}

absl::StatusOr<std::unique_ptr<ArrangementPlanner>> ArrangementPlanner::Make(
    Workload& workload, Arrangement arrangement, const StandardLayout* layout) {
  RETURN_IF_ERROR(
      CheckLimit("the number of micro-batches times that of stages",
                 int64_t{arrangement.micro_batches} * arrangement.meshes * arrangement.interleave,
                 kMaxPasses));
  ASSIGN_OR_RETURN(const Workload::Part* const part, workload.PartOf(arrangement));
  auto planner = absl::WrapUnique(new ArrangementPlanner(workload, *part, std::move(arrangement)));
  if (layout != nullptr) {
    planner->pins_.roles.emplace(*layout, part->model, part->rows,
                                 workload.options().cluster.devices_per_node);
  }
  if (!planner->arrangement_.row_shares.empty()) planner->pins_.unequal_rows = &part->rows;
  ASSIGN_OR_RETURN(planner->space_,
                   MakeSpace(part->model, planner->pins_, workload.options().optimizer,
                             workload.TimingOn(planner->arrangement_), workload.runner()));
  return planner;
}

absl::StatusOr<Candidate> ArrangementPlanner::Evaluate(Candidate candidate) {
  candidate.planner = this;
  if (!pins_.cuts.empty()) candidate.cuts = pins_.cuts;
  candidate.extra_bytes = 0;
  ASSIGN_OR_RETURN(candidate, evaluator_.Evaluate(std::move(candidate)));
  candidate.extra_bytes = candidate.peak_bytes() - std::ranges::max(NeededBytes(candidate));
  return candidate;
}

int64_t ArrangementPlanner::ExtraBytes(const Approach& approach, int mesh) const {
  return workload_.ExtraBytes(arrangement_.mesh, mesh) +
         (approach.spare_bytes.empty() ? 0 : approach.spare_bytes[mesh]);
}

std::vector<int64_t> ArrangementPlanner::NeededBytes(const Candidate& candidate) const {
  std::vector<int64_t> needed = workload_.NeededBytes(*candidate.replayed, arrangement_.mesh);
  for (size_t mesh = 0; int64_t spare : candidate.approach.spare_bytes) needed[mesh++] -= spare;
  return needed;
}

double ArrangementPlanner::AvoidableTrafficSeconds(const Candidate& candidate) const {
  double hidden_at_best = 0;
  for (const Choice& choice : candidate.solution.choices)
    hidden_at_best += kOverlapLoss * choice.cost.traffic_seconds / arrangement_.meshes;
  return candidate.replayed->step.parameter_traffic_seconds - hidden_at_best;
}

// FSDP2 gathers one unit ahead. Where a layer's halves have very unequal weights, as with experts,
// the heavy one's traffic has too little work beside it, unless the layer is one unit. Recomputed
// as one, it also keeps one input less, which the solver does not know.
absl::StatusOr<Candidate> ArrangementPlanner::EvaluateTrial(Candidate candidate, int64_t budget,
                                                            std::optional<bool>& joins_layers,
                                                            bool is_smallest) {
  candidate.joins_layers = joins_layers.value_or(false);
  ASSIGN_OR_RETURN(candidate, Evaluate(std::move(candidate)));
  const bool is_first = !std::exchange(joins_layers, candidate.joins_layers);
  const bool is_stuck = is_smallest && !candidate.joins_layers && !candidate.Fits(budget);
  const bool shows_traffic =
      is_first && overlaps_traffic() &&
      AvoidableTrafficSeconds(candidate) >= kTuning.much_exposed_traffic * candidate.seconds();
  if (!is_stuck && !shows_traffic) return candidate;
  Candidate joined = candidate;
  joined.joins_layers = true;
  ASSIGN_OR_RETURN(joined, Evaluate(std::move(joined)));
  const bool can_fit = joined.Fits(budget) || !(joined.is_free || is_smallest);
  joins_layers = can_fit && (is_stuck || CanBeat(joined.seconds(), candidate));
  return *joins_layers ? joined : candidate;
}

absl::StatusOr<std::vector<Candidate>> ArrangementPlanner::Propose(
    const Approach& approach, int64_t budget, Deadline deadline, GoesOn goes_on,
    const std::optional<Candidate>& earlier) {
  std::vector<Candidate> tries;
  if (deadline.Check()) return tries;
  const auto note = [&](const Candidate& candidate) {
    return goes_on(tries.emplace_back(candidate));
  };
  RETURN_IF_ERROR(arrangement_.meshes == 1
                      ? Fit(approach, budget, deadline, note, earlier)
                      : FitPipeline(approach, budget, deadline, note, earlier));
  return tries;
}

absl::Status ArrangementPlanner::Fit(const Approach& approach, int64_t budget, Deadline& deadline,
                                     GoesOn goes_on, const std::optional<Candidate>& earlier) {
  Search search = earlier ? *earlier->search : Search(space_.problem, approach.traffic_weight);
  const double nominal = budget + workload_.ExtraBytes(arrangement_.mesh, 0) - space_.fixed_bytes;
  double nominal_bound = 0;
  std::optional<bool> joins_layers = JoinsLayers(earlier);
  const auto propose = [&](double allowed) -> absl::StatusOr<std::optional<Trial>> {
    const Search::Result result = search.Fastest(allowed);
    // Of the budget, or of more where a replay has shown that the estimates are too high.
    const double bound = allowed < nominal ? nominal_bound : result.solution ? result.bound : 0;
    if (allowed == nominal) nominal_bound = bound;
    ASSIGN_OR_RETURN(
        const Candidate candidate,
        EvaluateTrial({.solution = result.solution ? *result.solution : search.Smallest(),
                       .approach = approach,
                       .bound = bound,
                       .price = result.price,
                       .is_free = allowed >= search.free_peak_bytes(),
                       .search = std::make_shared<const Search>(search)},
                      budget, joins_layers, /*is_smallest=*/!result.solution));
    if (!goes_on(candidate)) return std::nullopt;
    return Trial{candidate.solution.peak_bytes, candidate.peak_bytes(), !result.solution};
  };
  const double first =
      earlier ? budget + earlier->solution.peak_bytes - earlier->peak_bytes() : nominal;
  return TryBudgets(budget, first, deadline, propose);
}

// Each mesh's estimate is off by its own amount, so each gets its own allowance.
absl::Status ArrangementPlanner::FitPipeline(const Approach& approach, int64_t budget,
                                             Deadline& deadline, GoesOn goes_on,
                                             const std::optional<Candidate>& earlier) {
  std::vector<double> allowed(arrangement_.meshes);
  for (int mesh = 0; mesh < arrangement_.meshes; ++mesh) {
    const double error =
        earlier ? earlier->replayed->stages[mesh].peak_bytes - earlier->estimated_peaks[mesh]
                : space_.fixed_bytes;
    allowed[mesh] = budget + ExtraBytes(approach, mesh) - error;
  }
  const PipelineSchedule& schedule = evaluator_.ScheduleOf(approach);
  std::shared_ptr<const PipelineSearch> search = earlier ? earlier->pipeline_search : nullptr;
  if (!search || !SuitsBudgets(*search, earlier->estimated_peaks, allowed)) {
    search = std::make_shared<const PipelineSearch>(
        space_.problem, approach.traffic_weight, InFlightByMesh(schedule, arrangement_),
        workload_.Speeds(arrangement_), RouteOf(schedule, arrangement_), allowed, pins_.cuts);
  }
  std::optional<bool> joins_layers = JoinsLayers(earlier);
  for (int round = 0; round < kTuning.max_pipeline_trials && !deadline.Check(); ++round) {
    const std::optional<PipelineSearch::Result> result = search->Fastest(allowed);
    if (!result) break;
    ASSIGN_OR_RETURN(const Candidate candidate,
                     EvaluateTrial({.solution = result->solution,
                                    .cuts = search->cuts(),
                                    .approach = approach,
                                    .pipeline_search = search,
                                    .estimated_peaks = result->peak_bytes},
                                   budget, joins_layers));
    if (!goes_on(candidate) || (round > 0 && candidate.Fits(budget))) break;
    for (size_t mesh = 0; mesh < allowed.size(); ++mesh) {
      const double limit = budget + ExtraBytes(approach, static_cast<int>(mesh));
      const double estimate = result->peak_bytes[mesh],
                   peak = candidate.replayed->stages[mesh].peak_bytes, room = limit - peak;
      // A large error is taken to grow with the estimate. Only the first replay gives a mesh more,
      // since any that then overflows would cost one more round.
      if (room < 0) allowed[mesh] = estimate + room * (estimate / peak + round);
      if (room >= 0 && round == 0) allowed[mesh] = estimate + room;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Candidate> ArrangementPlanner::With(Checkpoints checkpoints, std::vector<int> cuts,
                                                   const Overlap& overlap) {
  std::optional<bool> joins_layers;
  if (!overlaps_traffic() || !pins_.roles->gathers_each_layer()) joins_layers = !overlaps_traffic();
  return EvaluateTrial({.solution = *Search(space_.problem, 1).Fastest(kInfinity).solution,
                        .checkpoints = std::move(checkpoints),
                        .cuts = std::move(cuts),
                        .approach = {.overlap = overlap}},
                       std::numeric_limits<int64_t>::max(), joins_layers);
}

absl::Status ArrangementPlanner::Refine(int64_t budget, Deadline& deadline, SpeculativePool& pool,
                                        std::optional<Candidate>& best) {
  if (arrangement_.meshes > 1) return absl::OkStatus();
  RETURN_IF_ERROR(regions_.Refine(budget, deadline, pool, best));
  if (best) best->planner = this;
  return absl::OkStatus();
}

absl::StatusOr<Candidate> ArrangementPlanner::Smallest() {
  const auto search = std::make_shared<Search>(space_.problem, 1);
  return Evaluate({.solution = search->Smallest(), .search = search});
}

absl::StatusOr<Candidate> ArrangementPlanner::Shrink(Candidate smallest) {
  Search search = *smallest.search;
  const auto take = [&](const Candidate& other) {
    if (IsSmaller(other, smallest)) smallest = other;
  };
  const double estimate = smallest.solution.peak_bytes;
  for (double factor : kTuning.smallest_factors) {
    ASSIGN_OR_RETURN(const Candidate other,
                     Evaluate({.solution = *search.Fastest(estimate * factor).solution}));
    take(other);
  }
  if (arrangement_.meshes > 1) return smallest;
  ASSIGN_OR_RETURN(const std::vector<Candidate> with_regions,
                   regions_.Smallest({.planner = this, .solution = search.Leanest()}));
  std::ranges::for_each(with_regions, take);
  return smallest;
}

absl::StatusOr<Rehearsal> ArrangementPlanner::Rehearse(const Candidate& candidate) const {
  Program program = Lower(model_, evaluator_.LayoutOf(candidate));
  const PlanOptions& options = workload_.options();
  Runner& runner = workload_.runner();
  ASSIGN_OR_RETURN(Replay replay,
                   options.cluster.device.type == DeviceType::kCpu
                       ? runner.ReplayProgram(program, options.optimizer)
                       : runner.ReserveProgram(program, options.optimizer, options.threads));
  return Rehearsal{std::move(program), std::move(replay)};
}

Plan ArrangementPlanner::MakePlan(const Candidate& candidate, Rehearsal rehearsal,
                                  int64_t budget) const {
  Layout layout = evaluator_.LayoutOf(candidate);
  Plan plan{*candidate.replayed};
  plan.program = std::move(rehearsal.program);
  DetailStep(rehearsal.replay, workload_.options().optimizer, workload_.TimingOn(arrangement_),
             plan);
  plan.row_shares = arrangement_.row_shares;
  workload_.Complete(part_, layout, plan);
  // Blocks describe the model's segments, with all their tokens.
  const bool is_rearranged = candidate.joins_layers || layout.overlap.slices > 1;
  layout.joined.clear();
  layout.overlap = {};
  plan.blocks = Blocks(model_, layout, pins_, is_rearranged ? Lower(model_, layout) : plan.program);
  plan.gains = GainsOf(model_, layout, workload_.TimingOn(arrangement_), workload_.runner());
  plan.nodes = NodePlans(model_, layout, workload_.runner());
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

  if (arrangement_.shape().overlaps()) plan.schedule = layout.schedule->name;
  if (pins_.roles) return plan;  // Nothing is left to search.
  plan.gap = Gap(candidate, BoundFor(candidate, budget)).value_or(0);
  return plan;
}

double ArrangementPlanner::BoundFor(const Candidate& candidate, int64_t budget) const {
  if (candidate.checkpoints) {
    Search search(space_.relaxed, candidate.approach.traffic_weight);
    const double bound = search.Bound(1.0 * (budget - space_.fixed_bytes));
    return std::isinf(bound) ? search.Bound(kInfinity) : bound;
  }
  if (candidate.bound > 0 && !candidate.joins_layers) return candidate.bound;
  // The solver's estimates miss what joining saves and what a pipeline adds, so the room that the
  // replay has left stands for the budget.
  const PipelineSchedule& schedule = evaluator_.ScheduleOf(candidate.approach);
  std::vector<double> room;
  room.reserve(arrangement_.meshes);
  for (int64_t needed : NeededBytes(candidate)) room.push_back(budget - needed);
  return PipelineBound(space_.problem, candidate.approach.traffic_weight, candidate.solution,
                       candidate.cuts, RouteOf(schedule, arrangement_),
                       InFlightByMesh(schedule, arrangement_), room);
}

std::optional<double> ArrangementPlanner::Gap(const Candidate& candidate, double bound) const {
  if (bound <= 0) return std::nullopt;
  return std::max(evaluator_.EstimatedSeconds(candidate) / bound - 1, 0.0);
}

}  // namespace meshplan

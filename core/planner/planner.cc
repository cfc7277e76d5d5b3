#include "core/planner/planner.h"

#include <algorithm>
#include <memory>

#include "core/base/status.h"
#include "core/cluster/validate.h"
#include "core/graph/validate.h"
#include "core/planner/constraints/pins.h"
#include "core/planner/constraints/residence.h"
#include "core/planner/constraints/workload.h"
#include "core/planner/search/device_memory.h"
#include "core/planner/search/free_search.h"
#include "core/planner/space/arrangements.h"
#include "core/planner/standard/advice.h"
#include "core/planner/standard/standard_planner.h"
#include "core/planner/standard/target_search.h"
#include "core/program/schedules.h"

namespace meshplan {
namespace {

constexpr int kMaxSearchedAxes = 3;  // The search's work grows exponentially with them.

// The plan of a standard layout, given or found for a target, and what a free one would gain.
absl::StatusOr<Plan> StandardPlan(const Graph& graph, Workload& workload, int64_t budget,
                                  Deadline& deadline) {
  const PlanOptions& options = workload.options();
  StandardPlanner standard(workload);
  const auto search = [&](const Budget& limit) -> absl::StatusOr<Finding> {
    ASSIGN_OR_RETURN(
        const StandardLayout layout,
        options.layout ? *options.layout : SearchTarget(workload, standard, limit.bytes, deadline));
    return standard.Find(layout);
  };
  ASSIGN_OR_RETURN(Plan plan, FitDevice(workload, budget, search));
  if (!options.advise) return plan;
  ASSIGN_OR_RETURN(const std::unique_ptr<Workload> free,
                   Workload::Make(graph, options, workload.runner(), /*is_standard=*/false));
  ASSIGN_OR_RETURN(plan.free_step_seconds, FreeSeconds(*free, budget, deadline));
  if (options.layout) {
    plan.advice =
        Advise(plan, workload.whole().rows.count / options.layout->dp / options.layout->fsdp,
               standard, deadline);
  }
  return plan;
}

}  // namespace

absl::Status ValidateOptions(const PlanOptions& options) {
  RETURN_IF_ERROR(ValidateCluster(options.cluster));
  if (options.residence) RETURN_IF_ERROR(ValidateResidence(options));
  const int meshes = options.residence ? options.residence->meshes : 1;
  if (!options.mesh.empty())
    RETURN_IF_ERROR(
        ValidateMesh(options.mesh, options.cluster, meshes, options.residence.has_value()));
  RETURN_IF_ERROR(CheckLimit("the number of mesh axes larger than 1",
                             std::ranges::count_if(options.mesh, [](int size) { return size > 1; }),
                             kMaxSearchedAxes));
  if (options.memory_budget.value_or(1) < 1) {
    return Invalid("memory_budget is ", *options.memory_budget, " bytes, but must be positive");
  }
  if (options.micro_batches < 0) {
    return Invalid("micro_batches is ", options.micro_batches, ", but must be positive");
  }
  for (const auto& [field, bound] : {std::pair{"batch", options.batch}, {"seq", options.seq}}) {
    if (bound < 0) return Invalid(field, " is ", bound, ", but must be positive");
  }
  if (options.layout) RETURN_IF_ERROR(ValidateLayout(*options.layout, options.cluster));
  if ((options.layout || options.target) && (!options.mesh.empty() || !options.pins.empty())) {
    return Invalid(options.layout ? "layout" : "target",
                   " chooses the mesh and the placements, so mesh and pins must be left out");
  }
  if (options.target && &options.first_schedule() != &DefaultSchedule()) {
    return Invalid("target chooses the schedule, so schedule must be left out");
  }
  if (options.target && !options.optimizer.has_setting) {
    return Invalid("optimizer is ", Quoted(options.optimizer.name),
                   ", for which a target's settings have no option");
  }
  if (options.target && options.precision && options.precision->fp8_products) {
    return Invalid("precision has fp8 products, for which a target's settings have no option");
  }
  return ValidatePins(options);
}

absl::StatusOr<Plan> MakePlan(const Graph& graph, const PlanOptions& options, Runner& runner,
                              const SearchObserver& observe) {
  Deadline deadline(options.time_limit);
  RETURN_IF_ERROR(ValidateOptions(options));
  const bool is_standard = options.layout || options.target;
  ASSIGN_OR_RETURN(const std::unique_ptr<Workload> workload,
                   Workload::Make(graph, options, runner, is_standard));
  if (const std::optional<Residence>& residence = options.residence) {
    const std::string_view why =
        PipelineObstacle(*workload, {options.mesh, residence->meshes, residence->interleave,
                                     std::max(workload->micro_batches(), 1)});
    if (!why.empty()) return Invalid("residence: the model cannot run in its pipeline: ", why);
  }
  const int64_t memory = options.cluster.device.memory_bytes;
  const int64_t budget = options.memory_budget.value_or(DefaultBudget(options.cluster));

  if (observe) observe({});
  ASSIGN_OR_RETURN(Plan plan, is_standard ? StandardPlan(graph, *workload, budget, deadline)
                                          : SearchFreely(*workload, budget, deadline, observe));
  plan.cut_short = deadline.has_cut_short();
  if (plan.cut_short) plan.warnings.emplace_back("the time limit cut the search short");
  const int64_t needed = std::ranges::max(workload->NeededBytes(plan, plan.program.mesh));
  plan.memory_budget += plan.peak.total() - needed;  // Its fullest device may be a larger one.
  if (needed > memory && needed <= budget) {
    plan.warnings.emplace_back(
        "the peak is within the given budget, but above the device's memory");
  }
  return plan;
}

}  // namespace meshplan

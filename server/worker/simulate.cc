#include "server/worker/simulate.h"

#include <sched.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "core/base/status.h"
#include "core/cluster/parse.h"
#include "core/cluster/parts.h"
#include "core/graph/resize.h"
#include "core/meta_info/analyze.h"
#include "core/plan/infeasible.h"
#include "core/planner/cost/calibrate.h"
#include "core/planner/planner.h"
#include "core/planner/survey.h"
#include "core/torch/fake_runner.h"
#include "server/convert/convert.h"

namespace meshplan {
namespace {

// The cores that this process may use. A search has little work for more than a few.
int SearchThreads() {
  constexpr int kMaxThreads = 6;
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? std::min(CPU_COUNT(&cores), kMaxThreads)
                                                         : 1;
}

// Nothing if there are no measurements and none are wanted, which saves looking up each node.
absl::StatusOr<std::unique_ptr<Calibration>> ReadCalibration(const worker::Job& job, bool measure,
                                                             Device device) {
  if (!measure && job.measurements().empty()) return nullptr;
  device.slowdown = 1;  // It comes on top of what was measured.
  std::vector<Measurement> measurements;
  for (const worker::Measurement& proto : job.measurements()) {
    ASSIGN_OR_RETURN(measurements.emplace_back(), FromProto(proto));
  }
  return std::make_unique<Calibration>(
      Calibrate(std::move(measurements), device, *MakeFakeRunner(device.type)));
}

std::set<std::string> MeasuredOn(const worker::Job& job) {
  std::set<std::string> all;
  for (const worker::Measurement& each : job.measurements()) all.insert(each.measured_on());
  return all;
}

void AskToMeasure(const std::vector<Graph>& calls, worker::Result& result) {
  for (const Graph& call : calls) *result.mutable_unmeasured()->add_calls() = ToProto(call);
}

absl::Status RunAnalyze(const worker::Job& job, worker::Result& result) {
  const v1::AnalyzeRequest& request = job.analyze();
  ASSIGN_OR_RETURN(const Graph graph, FromProto(request.graph(), GraphLimits::None()));
  ASSIGN_OR_RETURN(const Device device, PresetDevice(request.device()));
  ASSIGN_OR_RETURN(const auto calibration, ReadCalibration(job, request.measure(), device));
  ASSIGN_OR_RETURN(const Analysis analysis,
                   Analyze(graph, *MakeFakeRunner(device.type, calibration.get())));
  v1::Analysis& proto = *result.mutable_analysis() = ToProto(analysis);
  proto.set_device(device.name);
  proto.mutable_warnings()->MergeFrom(request.graph().notes());
  Assign(MeasuredOn(job), proto.mutable_measured_on());
  if (request.measure()) AskToMeasure(analysis.unmeasured, result);
  return absl::OkStatus();
}

absl::Status RunPlan(const worker::Job& job, worker::Result& result,
                     absl::FunctionRef<void(v1::Progress)> report) {
  const v1::PlanRequest& request = job.plan();
  ASSIGN_OR_RETURN(Graph graph, FromProto(request.graph(), GraphLimits::None()));
  ASSIGN_OR_RETURN(PlanOptions options, FromProto(request));
  ASSIGN_OR_RETURN(graph, Resized(std::move(graph), options.batch, options.seq));
  options.threads = SearchThreads();
  const Cluster given = options.cluster;
  if (job.has_refinement()) options.cluster = Slowed(given, ScalesOf(job.refinement()));
  const Device& device = options.cluster.device;
  ASSIGN_OR_RETURN(const auto calibration, ReadCalibration(job, request.measure(), device));
  const std::unique_ptr<Runner> runner =
      MakeFakeRunner(device.type, calibration.get(),
                     {device.memory_bytes - device.context_bytes, device.blas_workspace_bytes});
  if (job.surveys()) {
    ASSIGN_OR_RETURN(const std::vector<double> seconds, SurveyNodes(graph, options, *runner));
    Assign(seconds, result.mutable_survey()->mutable_step_seconds());
    return absl::OkStatus();
  }
  const absl::StatusOr<Plan> plan =
      MakePlan(graph, options, *runner, [&](const SearchProgress& best) {
        v1::Progress progress;
        progress.set_phase(v1::PHASE_SEARCHING);
        if (best.step_seconds) progress.set_best_step_seconds(*best.step_seconds);
        if (best.gap) progress.set_gap(*best.gap);
        report(std::move(progress));
      });
  if (const std::optional<int64_t> budget = MinMemoryBudget(plan.status())) {
    result.mutable_refusal()->set_message(plan.status().message());
    result.mutable_refusal()->mutable_detail()->set_min_memory_budget(*budget);
    if (!request.measure()) return absl::OkStatus();
    options.memory_budget = budget;  // It must still be enough once its plan is measured.
    ASSIGN_OR_RETURN(const Plan smallest, MakePlan(graph, options, *runner));
    AskToMeasure(smallest.unmeasured, result);
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(plan.status());
  options.cluster = given;  // A request with the plan's cluster must not be refined twice.
  v1::Plan& proto = *result.mutable_plan() = ToProto(*plan, options);
  if (job.has_refinement()) *proto.mutable_refinement() = job.refinement();
  proto.mutable_warnings()->MergeFrom(request.graph().notes());
  *proto.mutable_graph() = options.batch > 0 || options.seq > 0 ? ToProto(graph) : request.graph();
  Assign(MeasuredOn(job), proto.mutable_measured_on());
  result.set_cut_short(plan->cut_short);
  if (request.measure()) AskToMeasure(plan->unmeasured, result);
  return absl::OkStatus();
}

}  // namespace

absl::Status Simulate(const worker::Job& job, worker::Result& result,
                      absl::FunctionRef<void(v1::Progress)> report) {
  return job.has_plan() ? RunPlan(job, result, report) : RunAnalyze(job, result);
}

}  // namespace meshplan

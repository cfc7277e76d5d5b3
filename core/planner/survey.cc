#include "core/planner/survey.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "core/base/status.h"
#include "core/base/tuning.h"
#include "core/planner/constraints/workload.h"
#include "core/planner/search/device_memory.h"
#include "core/planner/search/rough_costs.h"
#include "core/planner/space/arrangements.h"

namespace meshplan {

absl::StatusOr<std::vector<double>> SurveyNodes(const Graph& graph, const PlanOptions& options,
                                                Runner& runner) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Workload> workload,
                   Workload::Make(graph, options, runner, /*is_standard=*/false));
  const RoughCostModel rough_costs(*workload);
  const auto least_seconds = [&](int nodes, int64_t budget) {
    const int devices = nodes * options.cluster.devices_per_node;
    double least = kInfinity;
    for (Arrangement& each : ArrangementsOn(*workload, devices)) {
      least = std::min(least, rough_costs.Estimate(std::move(each), budget).seconds);
    }
    const double kernels = std::min(least, rough_costs.KernelSeconds(devices));
    return kernels + kTuning.survey_overhead_share * (least - kernels);
  };
  const int64_t budget = options.memory_budget.value_or(DefaultBudget(options.cluster));
  const auto generous = static_cast<int64_t>(std::min(kTuning.survey_memory_error * budget, 1e18));
  std::vector<double> all;
  for (int nodes = 1; nodes <= options.cluster.nodes; ++nodes) {
    const double seconds = least_seconds(nodes, budget);
    all.push_back(std::isinf(seconds) ? least_seconds(nodes, generous) : seconds);
  }
  return all;
}

}  // namespace meshplan

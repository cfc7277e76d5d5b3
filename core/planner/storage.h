#ifndef MESHPLAN_CORE_PLANNER_STORAGE_H_
#define MESHPLAN_CORE_PLANNER_STORAGE_H_

#include <vector>

#include "absl/status/statusor.h"
#include "core/cluster/timing.h"
#include "core/graph/program.h"
#include "core/graph/runner.h"
#include "core/planner/pins.h"
#include "core/sharding/model.h"
#include "core/solver/problem.h"

namespace meshplan {

// How a parameter is used and stored.
struct ParameterOption {
  Placement placement;
  Storage storage;
};

// The options that FSDP2 and DTensor can run, and that the pin allows.
//
// A tied parameter has a single placement, whole unless it is pinned. That keeps the segments which
// read it independent of each other, and each can still take its part without communication.
absl::StatusOr<std::vector<ParameterOption>> ParameterOptions(const Model& model, ValueId parameter,
                                                              const ParameterPin& pin,
                                                              const Mesh& mesh);

// The time that a parameter's group spends on it in a step.
struct ParameterTime {
  double forward_traffic = 0, backward_traffic = 0;  // Gathers.
  double reduce_traffic = 0;
  double copies = 0;    // Into and out of its group's buffers.
  double regather = 0;  // One more gather with its copy, if it is not held.

  double traffic() const { return forward_traffic + backward_traffic + reduce_traffic; }
};

// `latency_share` is the parameter's share of its group's messages.
ParameterTime TimeParameter(const Input& input, const ParameterOption& option, double latency_share,
                            const Timing& timing);

// The parameter's part of the optimizer's step.
double UpdateSeconds(const Input& input, const ParameterOption& option, Optimizer optimizer,
                     const Timing& timing);

// The search's estimate of all that a parameter costs.
Cost CostOfParameter(const Input& input, const ParameterOption& option, bool is_tied,
                     double latency_share, Optimizer optimizer, const Timing& timing);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_STORAGE_H_

// What a parameter costs outside the kernels that read it: gathering it, reducing its gradient,
// updating it, and the memory for all that. Times are in seconds and sizes in bytes, on one device.

#ifndef MESHPLAN_CORE_PLANNER_COST_PARAMETER_COSTS_H_
#define MESHPLAN_CORE_PLANNER_COST_PARAMETER_COSTS_H_

#include "core/cluster/timing.h"
#include "core/model/model.h"
#include "core/program/program.h"
#include "core/runner/optimizers.h"
#include "core/runner/replay.h"
#include "core/solver/problem.h"

namespace meshplan {

// How a parameter is used and stored.
struct ParameterOption {
  Placement placement;
  Storage storage;
};

// What a parameter's costs depend on, besides its option.
struct ParameterUse {
  TensorType type;  // Global, in the dtype that is computed with.
  DType stored, reduced;
  bool is_trained = true;
  int micro_batches = 1;
  bool is_hidden_matrix = false;
  bool starts_with_gradient = false;
  // Where its storage can. The search assumes that each layer which may multiply in float8 will.
  bool gathers_fp8 = false;

  double GatheredItemBytes(const Storage& storage) const {
    return gathers_fp8 && storage.can_gather_fp8() ? 1 : type.dtype.bytes();
  }
};

ParameterUse UseOf(const Model& model, ValueId parameter);

// The time that a parameter takes outside the kernels that read it.
struct ParameterTime {
  struct Part {
    double forward_traffic = 0, backward_traffic = 0;  // Gathers.
    double reduce_traffic = 0;
    // Into and out of its group's buffers, casts, and adding up gradients.
    double forward_copies = 0, backward_copies = 0;

    double copies() const { return forward_copies + backward_copies; }
    double traffic() const { return forward_traffic + backward_traffic + reduce_traffic; }
    Part& operator+=(const Part& other);
  };

  Part each;            // For every micro-batch.
  Part once;            // For the first gather and the last reduction.
  double regather = 0;  // One more gather with its copy, if it is not held.
};

// `latency_share` is the parameter's share of its group's messages.
ParameterTime TimeParameter(const ParameterUse& use, const ParameterOption& option,
                            double latency_share, const Timing& timing);

// What one device stores of it.
TrainedShard ShardOf(const ParameterUse& use, const ParameterOption& option, const Mesh& mesh);

// For one copy to the device, if it is stored on the host.
double FetchSeconds(const ParameterUse& use, const ParameterOption& option, const Timing& timing);

// The parameter's part of the optimizer's step.
double UpdateSeconds(const ParameterUse& use, const ParameterOption& option, Optimizer optimizer,
                     const Timing& timing);

// The search's estimate of all that a parameter costs in a step.
Cost CostOfParameter(const ParameterUse& use, const ParameterOption& option, bool is_tied,
                     double latency_share, Optimizer optimizer, const Timing& timing);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_COST_PARAMETER_COSTS_H_

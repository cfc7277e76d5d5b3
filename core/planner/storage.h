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

// The ways to store a parameter whose gradient is summed along `axes`. It `is_cast` if it is
// computed with in another dtype than it is stored in.
std::vector<Storage> Storages(const Axes& axes, int micro_batches, bool is_pipelined, bool is_cast);

// The options that FSDP2 and DTensor can run, and that the pins allow.
//
// A tied parameter has a single placement, whole unless it is pinned. That keeps the segments which
// read it independent of each other, and each can still take its part without communication.
absl::StatusOr<std::vector<ParameterOption>> ParameterOptions(const Model& model, ValueId parameter,
                                                              const Pins& pins,
                                                              const Timing& timing);

// What a parameter's costs depend on, besides its option.
struct ParameterUse {
  TensorType type;  // Global, in the dtype that is computed with.
  DType stored, reduced;
  bool is_trained = true;
  int micro_batches = 1;
};

ParameterUse UseOf(const Model& model, ValueId parameter);

// The time that a parameter takes outside the kernels that read it.
struct ParameterTime {
  struct Part {
    double forward_traffic = 0, backward_traffic = 0;  // Gathers.
    double reduce_traffic = 0;
    double copies = 0;  // Into and out of its group's buffers, casts, and adding up gradients.

    double traffic() const { return forward_traffic + backward_traffic + reduce_traffic; }
    Part& operator+=(const Part& other);
  };

  Part each;            // For every micro-batch.
  Part once;            // For the first or the last.
  double regather = 0;  // One more gather with its copy, if it is not held.
};

// `latency_share` is the parameter's share of its group's messages.
ParameterTime TimeParameter(const ParameterUse& use, const ParameterOption& option,
                            double latency_share, const Timing& timing);

// The optimizer's state, in multiples of a parameter's stored size.
int StateCopies(Optimizer optimizer);

// What one device stores of it.
double StoredBytes(const ParameterUse& use, const ParameterOption& option, const Mesh& mesh);

// The parameter's part of the optimizer's step.
double UpdateSeconds(const ParameterUse& use, const ParameterOption& option, Optimizer optimizer,
                     const Timing& timing);

// The search's estimate of all that a parameter costs in a step.
Cost CostOfParameter(const ParameterUse& use, const ParameterOption& option, bool is_tied,
                     double latency_share, Optimizer optimizer, const Timing& timing);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_STORAGE_H_

// Lists the ways to place and to store a parameter.

#ifndef MESHPLAN_CORE_PLANNER_SPACE_PARAMETER_OPTIONS_H_
#define MESHPLAN_CORE_PLANNER_SPACE_PARAMETER_OPTIONS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "core/cluster/timing.h"
#include "core/model/model.h"
#include "core/planner/constraints/pins.h"
#include "core/program/program.h"

namespace meshplan {

// The ways to store a parameter whose gradient is summed along `axes`. It `is_cast` if it is
// computed with in another dtype than it is stored in.
std::vector<Storage> Storages(const Axes& axes, int micro_batches, bool is_pipelined, bool is_cast);

// The options that FSDP2 and DTensor can run, and that the pins allow.
//
// A tied parameter has a single placement, whole unless it is pinned. That keeps the segments which
// read it independent of each other, and each can still take its part without communication.
absl::StatusOr<std::vector<ParameterOption>> ParameterOptions(const Model& model, ValueId parameter,
                                                              const Pins& pins, Optimizer optimizer,
                                                              const Timing& timing);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SPACE_PARAMETER_OPTIONS_H_

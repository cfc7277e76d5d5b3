// What one step of a model achieves, whatever its plan. Throughput is this over the step's time.
#ifndef MESHPLAN_CORE_PLANNER_COST_USEFUL_WORK_H_
#define MESHPLAN_CORE_PLANNER_COST_USEFUL_WORK_H_

#include <cstdint>

#include "core/cluster/cluster.h"
#include "core/cluster/timing.h"
#include "core/model/model.h"

namespace meshplan {

// The indices that the first embedding of the batch looks up, padding included. 0 if there is none.
int64_t TokensOf(const Model& model);

// How long one device would take at its peak rates for the products, convolutions and attention of
// forward and backward. Nothing counts that is computed again, not even inside attention's
// backward, and neither does the half of attention that a causal mask hides.
double SecondsAtPeak(const Model& model, const Device& device);

// No layout of the model keeps devices busy for less, summed over all of them. It has each kernel
// that no implementation can spare, at the size at which that is most efficient, and no traffic.
double LeastDeviceSeconds(const Model& model, const Timing& timing);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_COST_USEFUL_WORK_H_

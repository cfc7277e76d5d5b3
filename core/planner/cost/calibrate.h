// Turns stored measurements into corrections of the simulation.

#ifndef MESHPLAN_CORE_PLANNER_COST_CALIBRATE_H_
#define MESHPLAN_CORE_PLANNER_COST_CALIBRATE_H_

#include <vector>

#include "core/cluster/cluster.h"
#include "core/runner/measurement.h"
#include "core/runner/runner.h"

namespace meshplan {

// Holds each measurement of `device` against the simulation of its call. `runner` stands for that
// device, and has no calibration. A call that it cannot run is left out.
Calibration Calibrate(std::vector<Measurement> measurements, const Device& device, Runner& runner);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_COST_CALIBRATE_H_

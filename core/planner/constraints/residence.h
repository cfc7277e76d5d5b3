// Plans for a job that is already running. Its model has changed, but its parameters, gradients and
// optimizer state stay where they are: that is its residence. All else is searched anew.

#ifndef MESHPLAN_CORE_PLANNER_CONSTRAINTS_RESIDENCE_H_
#define MESHPLAN_CORE_PLANNER_CONSTRAINTS_RESIDENCE_H_

#include "absl/status/status.h"
#include "core/model/model.h"
#include "core/planner/constraints/pins.h"

namespace meshplan {

// Checks what can be checked without the model. `options` have a residence.
absl::Status ValidateResidence(const PlanOptions& options);

// Fixes each resident parameter's option, the cuts of the pipeline, and the bytes that are idle.
absl::Status PinResidence(const PlanOptions& options, const Model& model, Pins& pins);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_CONSTRAINTS_RESIDENCE_H_

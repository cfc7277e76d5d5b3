// Runs one job on the workers.

#ifndef MESHPLAN_SERVER_JOBS_COMPUTATION_H_
#define MESHPLAN_SERVER_JOBS_COMPUTATION_H_

#include <atomic>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/fleet/fleet.h"
#include "server/requests/request.h"
#include "server/requests/results.h"

namespace meshplan {

// Has workers answer a request, and waits for them. To measure, it goes round:
//
//     simulate with what is stored --> nothing lacks a measurement --> done
//        ^              |
//        +-- store <-- measure what does, on a worker with the device
absl::StatusOr<Computed> Compute(const Request& request, Fleet& fleet, Results& results,
                                 const std::atomic<bool>& is_cancelled,
                                 absl::FunctionRef<void(const v1::Progress&)> report);

v1::Progress InPhase(v1::Phase phase);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_JOBS_COMPUTATION_H_

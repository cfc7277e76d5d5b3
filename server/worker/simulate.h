// A worker's jobs that run on the fake device: analysing and planning.

#ifndef MESHPLAN_SERVER_WORKER_SIMULATE_H_
#define MESHPLAN_SERVER_WORKER_SIMULATE_H_

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/worker/worker.pb.h"

namespace meshplan {

// Analyses or plans on the fake device, of which a process runs one at a time.
absl::Status Simulate(const worker::Job& job, worker::Result& result,
                      absl::FunctionRef<void(v1::Progress)> report);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_WORKER_SIMULATE_H_

// A capture worker: a Python process that makes the graph of one configuration, and then ends. So
// nothing that one tenant's configuration does to it reaches another's. Its other half is
// client/python/meshplan/_capture/worker.py.

#ifndef MESHPLAN_SERVER_FLEET_CAPTURE_PROCESS_H_
#define MESHPLAN_SERVER_FLEET_CAPTURE_PROCESS_H_

#include "absl/status/statusor.h"
#include "server/fleet/worker.h"
#include "server/fleet/worker_process.h"

namespace meshplan {

// The errors are those of `Worker::Run`, INVALID_ARGUMENT for a configuration that gives no graph,
// and FAILED_PRECONDITION if this machine has no Python that can capture.
absl::StatusOr<worker::Result> RunCapture(const ProcessOptions& options, const Dispatch& dispatch,
                                          absl::Duration overrun);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FLEET_CAPTURE_PROCESS_H_

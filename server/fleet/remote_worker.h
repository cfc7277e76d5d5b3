// A worker on another machine.

#ifndef MESHPLAN_SERVER_FLEET_REMOTE_WORKER_H_
#define MESHPLAN_SERVER_FLEET_REMOTE_WORKER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/fleet/worker.h"

namespace grpc {
class ChannelCredentials;
}

namespace meshplan {

// Connects to a worker that the operator runs. A job that is abandoned goes on to its end there.
absl::StatusOr<std::unique_ptr<Worker>> CallWorker(
    const std::string& address, const std::shared_ptr<grpc::ChannelCredentials>& credentials);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FLEET_REMOTE_WORKER_H_

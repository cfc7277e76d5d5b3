// All of a front end's workers: those that it starts itself, and remote ones that have a device to
// measure on.

#ifndef MESHPLAN_SERVER_FLEET_FLEET_H_
#define MESHPLAN_SERVER_FLEET_FLEET_H_

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/fleet/worker_pool.h"
#include "server/fleet/worker_process.h"
#include "server/rpc/security.h"

namespace meshplan {

struct FleetOptions {
  ProcessOptions process;
  int processes = 2;
  std::vector<std::string> remote_addresses;
  Security remote_security;
  absl::Duration overrun = absl::Seconds(60);  // Past a job's time limit, until it is abandoned.
};

// All of a front end's workers: a pool of its own processes, and one for each remote worker.
// Thread-safe.
class Fleet {
 public:
  // Returns when one process is ready. A remote worker may come and go.
  static absl::StatusOr<std::unique_ptr<Fleet>> Start(const FleetOptions& options,
                                                      Metrics& metrics);

  int size() const { return size_; }  // The number of workers.

  // It analyses and plans. All its workers are of this build.
  WorkerPool& local() { return *pools_.front(); }
  const worker::Build& build() const { return build_; }

  // The least busy pool that has this device, or a FAILED_PRECONDITION that says what there is.
  absl::StatusOr<WorkerPool*> PoolWithDevice(std::string_view device);

  // Runs a job of that kind in a process of its own. The errors are those of `WorkerPool::Run`.
  absl::StatusOr<worker::Result> Capture(const Dispatch& dispatch);

 private:
  Fleet(FleetOptions options, Metrics& metrics) : options_(std::move(options)), metrics_(metrics) {}

  absl::Status StartLocal();
  absl::Status StartRemote(const std::string& address);

  const FleetOptions options_;
  Metrics& metrics_;
  int size_ = 0;
  worker::Build build_;
  std::vector<std::unique_ptr<WorkerPool>> pools_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FLEET_FLEET_H_

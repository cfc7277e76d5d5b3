#ifndef MESHPLAN_SERVER_FRONT_WORKER_PROCESS_H_
#define MESHPLAN_SERVER_FRONT_WORKER_PROCESS_H_

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "server/worker/worker.pb.h"

namespace grpc {
class Channel;
}

namespace meshplan {

struct WorkerOptions {
  std::filesystem::path program;
  int64_t memory_bytes = int64_t{8} << 30;
};

// One meshplan-worker, and the connection to it. Not thread-safe.
class WorkerProcess {
 public:
  // Returns when the worker is ready.
  static absl::StatusOr<std::unique_ptr<WorkerProcess>> Start(const WorkerOptions& options);

  // Kills the process.
  ~WorkerProcess();

  const worker::Build& build() const { return build_; }
  bool IsAlive();

  // Returns the worker's answer, or one of these, after which the process is gone:
  //   ABORTED             it died, and the message says how
  //   RESOURCE_EXHAUSTED  it reached its memory limit
  //   DEADLINE_EXCEEDED   `timeout` passed
  //   CANCELLED           `cancelled` was notified
  absl::StatusOr<worker::Result> Run(const worker::Job& job, absl::Duration timeout,
                                     const absl::Notification& cancelled);

 private:
  explicit WorkerProcess(WorkerOptions options) : options_(std::move(options)) {}

  absl::Status Spawn();
  absl::Status Connect();
  void Kill();
  // For a worker that stopped answering. Makes sure that it is gone.
  absl::Status ExplainDeath();

  const WorkerOptions options_;
  std::filesystem::path folder_;  // Holds the socket.
  pid_t pid_ = 0;                 // 0 unless there is a process to reap.
  int wait_status_ = 0;
  std::shared_ptr<grpc::Channel> channel_;
  worker::Build build_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_WORKER_PROCESS_H_

// A worker that is a child process of the front end.

#ifndef MESHPLAN_SERVER_FLEET_WORKER_PROCESS_H_
#define MESHPLAN_SERVER_FLEET_WORKER_PROCESS_H_

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/fleet/worker.h"

namespace meshplan {

struct ProcessOptions {
  std::filesystem::path program;
  int64_t memory_bytes = int64_t{8} << 30;
  std::string device = "auto";
  std::string python = "python3";  // For capture workers.
};

// Starts a worker on this machine, and returns when it is ready. The process is killed when its job
// is abandoned, and with the result.
absl::StatusOr<std::unique_ptr<Worker>> SpawnWorker(const ProcessOptions& options);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FLEET_WORKER_PROCESS_H_

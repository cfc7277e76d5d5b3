// The front end as a whole. `main` fills these options from its flags, and starts it.

#ifndef MESHPLAN_SERVER_FRONT_SERVER_H_
#define MESHPLAN_SERVER_FRONT_SERVER_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/fleet/fleet.h"
#include "server/jobs/admission.h"
#include "server/requests/request.h"
#include "server/rpc/listener.h"

namespace meshplan {

struct StoreOptions {
  std::string location;  // A SQLite file, a PostgreSQL URL, or empty for memory.
  int64_t max_bytes = int64_t{10} << 30;
  absl::Duration lease = absl::Seconds(30);
  absl::Duration quarantine = absl::Hours(1);
  absl::Duration operation_retention = absl::Hours(30 * 24);
};

struct ServerOptions {
  ListenOptions listen;
  std::string tokens_path;
  std::string metrics_address;  // If any.
  StoreOptions store;
  FleetOptions fleet;
  RequestLimits requests;
  QueueLimits queue;
  int64_t max_backlog_bytes = int64_t{1} << 30;
  absl::Duration shutdown_grace = absl::Seconds(25);
};

// Runs the front end until the process is told to stop.
absl::Status Serve(ServerOptions options);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_SERVER_H_

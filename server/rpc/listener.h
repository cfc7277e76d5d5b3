// Starts and stops a gRPC server with health checks, for the front end and for workers.

#ifndef MESHPLAN_SERVER_RPC_LISTENER_H_
#define MESHPLAN_SERVER_RPC_LISTENER_H_

#include <sys/types.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/rpc/security.h"

namespace grpc {
class Server;
class Service;
}  // namespace grpc

namespace meshplan {

struct ListenOptions {
  std::string address;  // "HOST:PORT", where port 0 is any free one, or "unix:PATH".
  Security security;
  std::string health_address;  // If given, it serves health checks alone, to anyone, without TLS.
  int max_request_bytes = -1;  // -1: no limit.
  int max_response_bytes = -1;
  // If not 0, the parent process, which this one must not outlive. It has made a folder for the
  // socket, which is removed in the end.
  pid_t owner = 0;
};

// Serves until the process is told to stop. In health checks, "liveness" is SERVING all
// that time, while "" and `service_name` say whether it is ready.
class Listener {
 public:
  // Keeps SIGTERM and SIGINT for `WaitForStop`. Call it before any thread starts.
  static void HoldSignals();

  // Prints "listening on ADDRESS" to standard output, and then any "health on ADDRESS". `services`
  // must outlive the result.
  static absl::StatusOr<std::unique_ptr<Listener>> Start(
      const ListenOptions& options, const std::vector<grpc::Service*>& services,
      const std::string& service_name);

  // Lets answers go out, and cancels the calls that have none.
  ~Listener();

  // It starts out ready. Returns whether it is now. From any thread.
  bool SetReady(bool is_ready);

  // Returns true after a signal, or false once the owner is gone. It is then never ready again.
  bool WaitForStop();

  // For a process that ends without destroying this.
  void RemoveSocket() const;

 private:
  Listener(ListenOptions options, std::string service_name);

  const ListenOptions options_;
  const std::string service_name_;
  std::vector<std::unique_ptr<grpc::Server>> servers_;

  std::mutex mutex_;
  bool is_ready_ = false;
  bool is_stopping_ = false;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_RPC_LISTENER_H_

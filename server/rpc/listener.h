#ifndef MESHPLAN_SERVER_RPC_LISTENER_H_
#define MESHPLAN_SERVER_RPC_LISTENER_H_

#include <sys/types.h>

#include <memory>
#include <string>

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
  int max_request_bytes = -1;  // -1: no limit.
  int max_response_bytes = -1;
  // If not 0, the parent process, which this one must not outlive. It has made a folder for the
  // socket, which is removed in the end.
  pid_t owner = 0;
};

// Serves one service, with health checks, until the process is told to stop.
class Listener {
 public:
  // Keeps SIGTERM and SIGINT for `WaitForStop`. Call it before any thread starts.
  static void HoldSignals();

  // Prints "listening on ADDRESS" to standard output. `service` must outlive the result.
  static absl::StatusOr<std::unique_ptr<Listener>> Start(const ListenOptions& options,
                                                         grpc::Service& service,
                                                         const std::string& service_name);

  // Lets answers go out, and cancels the calls that have none.
  ~Listener();

  // Returns true after a signal, or false once the owner is gone. Health is then NOT_SERVING.
  bool WaitForStop();

  // For a process that ends without destroying this.
  void RemoveSocket() const;

 private:
  Listener(ListenOptions options, std::unique_ptr<grpc::Server> server);

  const ListenOptions options_;
  const std::unique_ptr<grpc::Server> server_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_RPC_LISTENER_H_

// Serves routes over gRPC. It is the one place where calls are identified, counted and logged. It
// must be destroyed after its server, and before what the routes use.

#ifndef MESHPLAN_SERVER_FRONT_ROUTER_H_
#define MESHPLAN_SERVER_FRONT_ROUTER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "server/base/metrics.h"
#include "server/front/authenticator.h"
#include "server/front/executor.h"
#include "server/front/rpc.h"

namespace grpc {
class ByteBuffer;
class CallbackServerContext;
class Service;
}  // namespace grpc

namespace meshplan {

class Router {
 public:
  // The requests that wait for a thread may hold `max_backlog_bytes`.
  Router(std::vector<Route> routes, const Authenticator& authenticator, int64_t max_backlog_bytes,
         Metrics& metrics);
  ~Router();

  std::vector<grpc::Service*> services() const;

 private:
  class Reactor;
  class Service;

  Reactor* Begin(const Route& route, grpc::CallbackServerContext& context,
                 grpc::ByteBuffer& request);

  const std::vector<Route> routes_;
  const Authenticator& authenticator_;
  const int64_t max_backlog_bytes_;
  Metrics& metrics_;
  std::map<std::string, std::unique_ptr<Service>> services_;  // By name.
  Executor small_, large_;
};

// For `Security::gate`.
absl::Status CheckAtGate(const Authenticator& authenticator, Metrics& metrics,
                         std::string_view method, const Credentials& proof);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_ROUTER_H_

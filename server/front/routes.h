// The RPCs as a table. A route takes a request's bytes, asks the backend and answers, and knows
// nothing of gRPC's machinery.

#ifndef MESHPLAN_SERVER_FRONT_ROUTES_H_
#define MESHPLAN_SERVER_FRONT_ROUTES_H_

#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "absl/status/statusor.h"
#include "core/base/status.h"
#include "server/base/metrics.h"
#include "server/front/rpc.h"
#include "server/front/watchers.h"
#include "server/jobs/board.h"
#include "server/jobs/scheduler.h"
#include "server/requests/request.h"
#include "server/requests/results.h"
#include "server/requests/wire.h"
#include "server/store/ledger.h"
#include "server/store/records.h"

namespace meshplan {

// What the routes work with.
struct Backend {
  const RequestLimits& limits;
  Records& records;
  Ledger& ledger;
  Results& results;
  JobBoard& board;
  Scheduler& scheduler;
  Watchers& watchers;
  Metrics& metrics;
};

// Each refers to `backend`.
std::vector<Route> PlanningRoutes(const Backend& backend);   // Those that start jobs.
std::vector<Route> OperationRoutes(const Backend& backend);  // What follows an operation's start.
std::vector<Route> CatalogRoutes(const Backend& backend);    // Stored plans and graphs.

inline constexpr std::string_view kPlanner = "/meshplan.v1.Planner/";

using RpcPtr = std::shared_ptr<Rpc>;

// A handler that returns a value has the response, as bytes.
template <typename Message, typename Result>
absl::Status Handle(Result (*handler)(const Backend&, const RpcPtr&, const Message&),
                    const Backend& backend, const RpcPtr& call, const Message& request) {
  if constexpr (std::is_same_v<Result, absl::Status>) {
    return handler(backend, call, request);
  } else {
    call->Finish(handler(backend, call, request));
    return absl::OkStatus();
  }
}

// A route whose handler gets a parsed request.
template <typename Message, typename Result>
Route MakeRoute(std::string_view service, std::string_view method, const Backend& backend,
                Result (*handler)(const Backend&, const RpcPtr&, const Message&)) {
  return {absl::StrCat(service, method), [&backend, handler](const RpcPtr& call) -> absl::Status {
            Message request;
            RETURN_IF_ERROR(Parse(call->TakeRequest(), backend.limits, request));
            return Handle(handler, backend, call, request);
          }};
}

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_ROUTES_H_

#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "server/front/paging.h"
#include "server/front/routes.h"
#include "server/rpc/status.h"

namespace meshplan {
namespace {

namespace longrunning = google::longrunning;

absl::StatusOr<Ledger::Operation> Find(const Backend& backend, Rpc& call, std::string_view name) {
  RETURN_IF_ERROR(CheckName("name", name, backend.limits));
  ASSIGN_OR_RETURN(Ledger::Operation operation, backend.ledger.Get(call.caller().tenant, name));
  call.NoteJob(operation.job);
  return operation;
}

absl::StatusOr<std::string> Get(const Backend& backend, const RpcPtr& call,
                                const longrunning::GetOperationRequest& request) {
  ASSIGN_OR_RETURN(const Ledger::Operation operation, Find(backend, *call, request.name()));
  ASSIGN_OR_RETURN(const auto described, backend.watchers.Describe(operation));
  return described.SerializeAsString();
}

// Whether only those that are done, or only the others.
absl::StatusOr<std::optional<bool>> ReadFilter(std::string_view given) {
  const std::string filter = absl::AsciiStrToLower(absl::StrReplaceAll(given, {{" ", ""}}));
  if (filter.empty()) return std::optional<bool>();
  if (filter == "done=true" || filter == "done=false") return std::optional(filter == "done=true");
  return InField("filter", Invalid("filter is ", Quoted(given),
                                   ", but must be done=true, done=false or empty"));
}

absl::StatusOr<std::string> List(const Backend& backend, const RpcPtr& call,
                                 const longrunning::ListOperationsRequest& request) {
  ASSIGN_OR_RETURN(const std::optional<bool> done, ReadFilter(request.filter()));
  ASSIGN_OR_RETURN(const Page page, PageOf(request));
  ASSIGN_OR_RETURN(auto operations, backend.ledger.List(call->caller().tenant, done, page));
  longrunning::ListOperationsResponse response;
  response.set_next_page_token(EndPage(page, operations));
  for (Ledger::Operation& operation : operations) {
    operation.with_detail = false;
    ASSIGN_OR_RETURN(*response.add_operations(), backend.watchers.Describe(operation));
  }
  return response.SerializeAsString();
}

absl::StatusOr<std::string> Cancel(const Backend& backend, const RpcPtr& call,
                                   const longrunning::CancelOperationRequest& request) {
  ASSIGN_OR_RETURN(const Ledger::Operation operation, Find(backend, *call, request.name()));
  RETURN_IF_ERROR(backend.ledger.Cancel(
      operation, OutcomeOf(absl::CancelledError("the operation was cancelled"))));
  backend.scheduler.Sync();
  backend.watchers.Wake();
  return "";
}

absl::Status Wait(const Backend& backend, const RpcPtr& call,
                  const longrunning::WaitOperationRequest& request) {
  ASSIGN_OR_RETURN(Ledger::Operation operation, Find(backend, *call, request.name()));
  const absl::Duration timeout = request.has_timeout()
                                     ? absl::Seconds(request.timeout().seconds()) +
                                           absl::Nanoseconds(request.timeout().nanos())
                                     : absl::InfiniteDuration();
  backend.watchers.Add(call, std::move(operation), absl::Now() + timeout);
  return absl::OkStatus();
}

absl::Status Watch(const Backend& backend, const RpcPtr& call,
                   const v1::WatchOperationRequest& request) {
  ASSIGN_OR_RETURN(Ledger::Operation operation, Find(backend, *call, request.name()));
  backend.watchers.Add(call, std::move(operation), /*deadline=*/std::nullopt);
  return absl::OkStatus();
}

}  // namespace

std::vector<Route> OperationRoutes(const Backend& backend) {
  constexpr std::string_view kOperations = "/google.longrunning.Operations/";
  return {MakeRoute(kOperations, "GetOperation", backend, Get),
          MakeRoute(kOperations, "ListOperations", backend, List),
          MakeRoute(kOperations, "CancelOperation", backend, Cancel),
          MakeRoute(kOperations, "WaitOperation", backend, Wait),
          MakeRoute(kPlanner, "WatchOperation", backend, Watch)};
}

}  // namespace meshplan

#include <optional>
#include <utility>

#include "server/base/random_name.h"
#include "server/front/routes.h"
#include "server/rpc/status.h"

namespace meshplan {
namespace {

// Nothing if it must be computed. The request then has its graph.
absl::StatusOr<std::optional<Answer>> LookUp(const Backend& backend, Rpc& call, Request& request,
                                             bool with_detail) {
  call.NoteJob(request.JobKey());
  ASSIGN_OR_RETURN(std::optional<Answer> stored, backend.results.Find(request, with_detail));
  if (stored) {
    backend.metrics.requests.Add({{"source", "store"}}).Increment();
  } else if (CanonicalGraph& graph = request.graph; graph.bytes.empty()) {
    auto record = backend.records.Get({request.tenant, kGraph, graph.fingerprint}, true);
    if (absl::IsNotFound(record.status())) return Missing(kGraph, graph.fingerprint);
    RETURN_IF_ERROR(record.status());
    graph.bytes = std::move(record->content.detail);
  }
  return stored;
}

absl::StatusOr<Answer> Labelled(const Backend& backend, std::string_view tenant, Answer answer,
                                const LabelMap& labels) {
  if (labels.empty() || answer.key.empty()) return answer;
  absl::Status status = backend.records.AddLabels({tenant, kPlan, answer.key}, labels);
  if (absl::IsNotFound(status)) return absl::UnavailableError("the plan has just been deleted");
  if (absl::IsUnavailable(status)) return status;
  if (!status.ok()) {
    answer.Warn(absl::StrCat("The server could not store the labels: ", status.message()));
  }
  return answer;
}

absl::StatusOr<std::string> Respond(const Backend& backend, const Rpc& call,
                                    absl::StatusOr<Answer> answer, const LabelMap& labels,
                                    bool with_detail) {
  RETURN_IF_ERROR(answer.status());
  ASSIGN_OR_RETURN(answer, Labelled(backend, call.caller().tenant, *std::move(answer), labels));
  return answer->Response(with_detail);
}

template <typename Message>
absl::Status AnswerOrWait(const Backend& backend, const RpcPtr& call, const Message& given) {
  ASSIGN_OR_RETURN(Request request, ReadRequest(given, call->caller().tenant, backend.limits));
  ASSIGN_OR_RETURN(auto stored, LookUp(backend, *call, request, request.with_detail));
  const auto respond = [&backend, call, labels = request.labels,
                        with_detail = request.with_detail](absl::StatusOr<Answer> answer) {
    call->Finish(Respond(backend, *call, std::move(answer), labels, with_detail));
  };
  if (stored) {
    respond(*std::move(stored));
    return absl::OkStatus();
  }
  const auto on_answer = [call, respond](const JobBoard::SharedAnswer& answer) {
    call->Resume([respond, answer] { respond(*answer); });
  };
  ASSIGN_OR_RETURN(auto leave, backend.board.Join(std::move(request), call->caller(), on_answer));
  call->OnCancel(std::move(leave));
  return absl::OkStatus();
}

absl::StatusOr<std::string> StartPlan(const Backend& backend, const RpcPtr& call,
                                      const v1::PlanRequest& given) {
  ASSIGN_OR_RETURN(Request request, ReadRequest(given, call->caller().tenant, backend.limits));
  ASSIGN_OR_RETURN(auto stored, LookUp(backend, *call, request, /*with_detail=*/false));
  Ledger::Operation operation{.name = "operations/" + RandomName(),
                              .tenant = request.tenant,
                              .job = request.JobKey(),
                              .with_detail = request.with_detail};
  if (stored) {
    ASSIGN_OR_RETURN(const Answer answer,
                     Labelled(backend, request.tenant, *std::move(stored), request.labels));
    operation.outcome = OutcomeOf(answer);
    RETURN_IF_ERROR(backend.ledger.AddDone(operation));
  } else {
    RETURN_IF_ERROR(backend.scheduler.Open(operation, request, call->caller()));
  }
  ASSIGN_OR_RETURN(const auto described, backend.watchers.Describe(operation));
  return described.SerializeAsString();
}

}  // namespace

std::vector<Route> PlanningRoutes(const Backend& backend) {
  return {MakeRoute(kPlanner, "Analyze", backend, AnswerOrWait<v1::AnalyzeRequest>),
          MakeRoute(kPlanner, "Plan", backend, AnswerOrWait<v1::PlanRequest>),
          MakeRoute(kPlanner, "StartPlan", backend, StartPlan)};
}

}  // namespace meshplan

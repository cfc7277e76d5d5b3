#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "server/base/random_name.h"
#include "server/front/routes.h"
#include "server/jobs/fit.h"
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

absl::Status Estimate(const Backend& backend, const RpcPtr& call, const v1::PlanRequest& given) {
  if (!given.has_layout()) return InField("layout", Invalid("layout is missing"));
  return AnswerOrWait(backend, call, given);
}

// Collects the answers of a call of `Fit`, and finishes it after the last. Each size is written by
// one thread, before that thread counts it.
struct FitCall {
  void Note(size_t size, absl::StatusOr<Answer> answer) {
    if (answer.ok()) answer = Labelled(backend, call->caller().tenant, *std::move(answer), labels);
    if (answer.ok()) answer->content.detail = {};
    outcomes[size].answer = std::move(answer);
    if (++answered < outcomes.size()) return;
    const absl::StatusOr<v1::FitResponse> response = Tabulate(outcomes);
    response.ok() ? call->Finish(response->SerializeAsString()) : call->Finish(response.status());
  }

  const Backend& backend;
  const RpcPtr call;
  const LabelMap labels;
  std::vector<SizeOutcome> outcomes;
  std::atomic<size_t> answered = 0;
};

absl::Status Fit(const Backend& backend, const RpcPtr& call, const v1::FitRequest& given) {
  ASSIGN_OR_RETURN(auto requests, ReadRequests(given, call->caller().tenant, backend.limits));
  const auto fit = std::make_shared<FitCall>(backend, call, requests.front().labels);
  for (const Request& request : requests) {
    const v1::Cluster& cluster = request.options.plan().custom_cluster();
    fit->outcomes.push_back({cluster.nodes() * cluster.devices_per_node(), cluster.nodes()});
  }
  std::vector<std::function<void()>> leaves;
  const auto ask = [&](size_t size) -> absl::Status {
    ASSIGN_OR_RETURN(auto stored, LookUp(backend, *call, requests[size], /*with_detail=*/false));
    if (stored) {
      fit->Note(size, *std::move(stored));
      return absl::OkStatus();
    }
    const auto on_answer = [fit, size](const JobBoard::SharedAnswer& answer) {
      fit->call->Resume([fit, size, answer] { fit->Note(size, *answer); });
    };
    ASSIGN_OR_RETURN(auto leave,
                     backend.board.Join(std::move(requests[size]), call->caller(), on_answer));
    leaves.push_back(std::move(leave));
    return absl::OkStatus();
  };
  absl::Status status;
  for (size_t size = 0; size < requests.size() && status.ok(); ++size) status = ask(size);
  auto leave_all = [leaves = std::move(leaves)] {
    for (const std::function<void()>& leave : leaves) leave();
  };
  status.ok() ? call->OnCancel(std::move(leave_all)) : leave_all();
  return status;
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
          MakeRoute(kPlanner, "Estimate", backend, Estimate),
          MakeRoute(kPlanner, "Fit", backend, Fit),
          MakeRoute(kPlanner, "StartPlan", backend, StartPlan)};
}

}  // namespace meshplan

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "server/base/random_name.h"
#include "server/front/routes.h"
#include "server/requests/fit.h"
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
    const Address address{request.tenant, kGraph, graph.fingerprint};
    ASSIGN_OR_RETURN(Record record, backend.records.Get(address, /*with_detail=*/true));
    graph.bytes = std::move(record.content.detail);
  }
  return stored;
}

absl::StatusOr<Answer> StoreLabels(const Backend& backend, std::string_view tenant, Answer answer,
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

using Leave = std::function<void()>;

// Gives `take` the labelled answer: at once from the store, or on another thread once its job has
// ended. Returns how to leave that job.
absl::StatusOr<Leave> FindOrJoinJob(const Backend& backend, const RpcPtr& call, Request request,
                                    std::function<void(absl::StatusOr<Answer>)> take) {
  ASSIGN_OR_RETURN(auto stored, LookUp(backend, *call, request, request.with_detail));
  const auto label = [&backend, call, labels = request.labels,
                      take = std::move(take)](absl::StatusOr<Answer> answer) {
    if (answer.ok())
      answer = StoreLabels(backend, call->caller().tenant, *std::move(answer), labels);
    take(std::move(answer));
  };
  if (stored) {
    label(*std::move(stored));
    return Leave([] {});
  }
  return backend.board.Join(std::move(request), call->caller(),
                            [call, label](const JobBoard::SharedAnswer& answer) {
                              call->Resume([label, answer] { label(*answer); });
                            });
}

template <typename Message>
absl::Status AnswerOrWait(const Backend& backend, const RpcPtr& call, const Message& given) {
  ASSIGN_OR_RETURN(Request request, ReadRequest(given, call->caller().tenant, backend.limits));
  const auto respond = [call,
                        with_detail = request.with_detail](const absl::StatusOr<Answer>& answer) {
    answer.ok() ? call->Finish(answer->Response(with_detail)) : call->Finish(answer.status());
  };
  ASSIGN_OR_RETURN(Leave leave, FindOrJoinJob(backend, call, std::move(request), respond));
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
    if (answer.ok()) answer->content.detail = {};
    outcomes[size].answer = std::move(answer);
    if (++answered < outcomes.size()) return;
    const absl::StatusOr<v1::FitResponse> response = Tabulate(outcomes);
    response.ok() ? call->Finish(response->SerializeAsString()) : call->Finish(response.status());
  }

  const RpcPtr call;
  std::vector<SizeOutcome> outcomes;
  std::atomic<size_t> answered = 0;
};

absl::Status Fit(const Backend& backend, const RpcPtr& call, const v1::FitRequest& given) {
  ASSIGN_OR_RETURN(auto requests, ReadRequests(given, call->caller().tenant, backend.limits));
  const auto fit = std::make_shared<FitCall>(call);
  for (const Request& request : requests) {
    const v1::Cluster& cluster = request.options.plan().custom_cluster();
    fit->outcomes.push_back({cluster.nodes() * cluster.devices_per_node(), cluster.nodes()});
  }
  std::vector<Leave> leaves;
  absl::Status status;
  for (size_t size = 0; size < requests.size() && status.ok(); ++size) {
    absl::StatusOr<Leave> leave = FindOrJoinJob(backend, call, std::move(requests[size]),
                                                std::bind_front(&FitCall::Note, fit, size));
    status = leave.status();
    if (leave.ok()) leaves.push_back(*std::move(leave));
  }
  auto leave_all = [leaves = std::move(leaves)] {
    for (const Leave& leave : leaves) leave();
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
                     StoreLabels(backend, request.tenant, *std::move(stored), request.labels));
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

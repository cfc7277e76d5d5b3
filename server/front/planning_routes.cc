#include <atomic>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "server/base/random_name.h"
#include "server/front/answers.h"
#include "server/front/routes.h"
#include "server/requests/fit.h"
#include "server/rpc/status.h"

namespace meshplan {
namespace {

template <typename Message>
absl::Status AnswerOrWait(const Backend& backend, const RpcPtr& call, const Message& given) {
  ASSIGN_OR_RETURN(Request request, ReadRequest(given, call->caller().tenant, backend.limits));
  const auto respond = [call,
                        with_detail = request.with_detail](const absl::StatusOr<Answer>& answer) {
    answer.ok() ? call->Finish(answer->Response(with_detail)) : call->Finish(answer.status());
  };
  return FindOrJoinJob(backend, call, std::move(request), respond);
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
  for (size_t size = 0; size < requests.size(); ++size) {
    RETURN_IF_ERROR(FindOrJoinJob(backend, call, std::move(requests[size]),
                                  std::bind_front(&FitCall::Note, fit, size)));
  }
  return absl::OkStatus();
}

template <typename Message>
absl::StatusOr<std::string> Start(const Backend& backend, const RpcPtr& call,
                                  const Message& given) {
  ASSIGN_OR_RETURN(Request request, ReadRequest(given, call->caller().tenant, backend.limits));
  ASSIGN_OR_RETURN(auto stored, LookUp(backend, *call, request, /*with_detail=*/false));
  Ledger::Operation operation{.name = "operations/" + RandomName(),
                              .tenant = request.tenant,
                              .job = request.JobKey(),
                              .with_detail = request.with_detail};
  if (stored) {
    RETURN_IF_ERROR(backend.results.AddLabels(request.tenant, request.labels, *stored));
    operation.outcome = OutcomeOf(*stored);
    RETURN_IF_ERROR(backend.ledger.AddDone(operation));
  } else {
    RETURN_IF_ERROR(backend.scheduler.Open(operation, request, call->caller()));
  }
  ASSIGN_OR_RETURN(const auto described, backend.watchers.Describe(operation));
  return described.SerializeAsString();
}

}  // namespace

std::vector<Route> PlanningRoutes(const Backend& backend) {
  return {MakeModelRoute("Analyze", backend, AnswerOrWait<v1::AnalyzeRequest>),
          MakeModelRoute("Plan", backend, AnswerOrWait<v1::PlanRequest>),
          MakeModelRoute("Estimate", backend, Estimate),
          MakeModelRoute("Fit", backend, Fit),
          MakeModelRoute("Choose", backend, AnswerOrWait<v1::ChooseRequest>),
          MakeModelRoute("StartPlan", backend, Start<v1::PlanRequest>),
          MakeModelRoute("StartChoose", backend, Start<v1::ChooseRequest>)};
}

}  // namespace meshplan

#include "server/front/answers.h"

#include "core/graph/resize.h"
#include "server/convert/convert.h"

namespace meshplan {
namespace {

// Nothing if the graph does not take that size.
std::optional<v1::Graph> AtSizeOf(const v1::HfConfig& config, const v1::Graph& general,
                                  const GraphLimits& limits) {
  absl::StatusOr<Graph> graph = FromProto(general, limits);
  if (graph.ok()) graph = Resized(*std::move(graph), config.batch(), config.seq());
  if (!graph.ok()) return std::nullopt;
  v1::Graph resized = ToProto(*graph);
  *resized.mutable_notes() = general.notes();
  return resized;
}

absl::Status Capture(const Backend& backend, const RpcPtr& call, const v1::HfConfig& config,
                     bool for_any_size, const std::function<void(v1::Graph)>& take) {
  ASSIGN_OR_RETURN(Request request,
                   ReadRequest(config, for_any_size, call->caller().tenant, backend.limits));
  const auto go_on = [=, &backend](const absl::StatusOr<Answer>& answer) -> absl::Status {
    RETURN_IF_ERROR(answer.status());
    v1::Graph captured;
    RETURN_IF_ERROR(Parse(answer->content.detail, backend.limits, captured), "hf_config: ");
    std::optional<v1::Graph> graph =
        for_any_size ? AtSizeOf(config, captured, backend.limits.graph) : std::move(captured);
    if (!graph) return Capture(backend, call, config, /*for_any_size=*/false, take);
    take(*std::move(graph));
    return absl::OkStatus();
  };
  return FindOrJoinJob(backend, call, std::move(request), [call, go_on](const auto& answer) {
    if (absl::Status status = go_on(answer); !status.ok()) call->Finish(std::move(status));
  });
}

}  // namespace

absl::StatusOr<std::optional<Answer>> LookUp(const Backend& backend, Rpc& call, Request& request,
                                             bool with_detail) {
  call.NoteJob(request.JobKey());
  ASSIGN_OR_RETURN(std::optional<Answer> stored, backend.results.Find(request, with_detail));
  if (stored) {
    backend.metrics.requests.Add({{"source", "store"}}).Increment();
  } else if (CanonicalGraph& graph = request.graph;
             graph.bytes.empty() && request.kind() != kCapture) {
    const Address address{request.tenant, kGraph, graph.fingerprint};
    ASSIGN_OR_RETURN(Record record, backend.records.Get(address, /*with_detail=*/true));
    graph.bytes = std::move(record.content.detail);
  }
  return stored;
}

absl::Status FindOrJoinJob(const Backend& backend, const RpcPtr& call, Request request,
                           std::function<void(absl::StatusOr<Answer>)> take) {
  ASSIGN_OR_RETURN(auto stored, LookUp(backend, *call, request, request.with_detail));
  const auto label = [&backend, call, labels = request.labels,
                      take = std::move(take)](absl::StatusOr<Answer> answer) {
    const absl::Status status =
        answer.ok() ? backend.results.AddLabels(call->caller().tenant, labels, *answer)
                    : answer.status();
    status.ok() ? take(std::move(answer)) : take(status);
  };
  if (stored) {
    label(*std::move(stored));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(auto leave,
                   backend.board.Join(std::move(request), call->caller(),
                                      [call, label](const JobBoard::SharedAnswer& answer) {
                                        call->Resume([label, answer] { label(*answer); });
                                      }));
  call->OnEnd(std::move(leave));
  return absl::OkStatus();
}

absl::Status FindOrCapture(const Backend& backend, const RpcPtr& call, const v1::HfConfig& config,
                           const std::function<void(v1::Graph)>& take) {
  return Capture(backend, call, config, /*for_any_size=*/true, take);
}

}  // namespace meshplan

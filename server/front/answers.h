// How routes come by results: from the store, or from a job that they wait for without a thread.

#ifndef MESHPLAN_SERVER_FRONT_ANSWERS_H_
#define MESHPLAN_SERVER_FRONT_ANSWERS_H_

#include <functional>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "server/front/routes.h"

namespace meshplan {

// Nothing if it must be computed. The request then has its graph.
absl::StatusOr<std::optional<Answer>> LookUp(const Backend& backend, Rpc& call, Request& request,
                                             bool with_detail);

// Gives `take` the labelled answer: at once from the store, or on another thread once its job has
// ended. The call leaves that job if it ends before.
absl::Status FindOrJoinJob(const Backend& backend, const RpcPtr& call, Request request,
                           std::function<void(absl::StatusOr<Answer>)> take);

// Gives `take` the graph of a configuration in the same way, or finishes the call with an error.
// One capture serves all sizes, unless the model's code depends on the size.
absl::Status FindOrCapture(const Backend& backend, const RpcPtr& call, const v1::HfConfig& config,
                           const std::function<void(v1::Graph)>& take);

// The message of a request that names its model.
template <typename Message>
Message& ModelOf(Message& request) {
  return request;
}
inline v1::PlanRequest& ModelOf(v1::ChooseRequest& request) { return *request.mutable_plan(); }

// As `MakeRoute`, for a request that names a model. The handler gets a graph for an `hf_config`.
template <typename Message, typename Result>
Route MakeModelRoute(std::string_view method, const Backend& backend,
                     Result (*handler)(const Backend&, const RpcPtr&, const Message&)) {
  const auto handle = [&backend, handler](const RpcPtr& call) -> absl::Status {
    Message request;
    RETURN_IF_ERROR(Parse(call->TakeRequest(), backend.limits, request));
    auto& model = ModelOf(request);
    if (!model.has_hf_config()) return Handle(handler, backend, call, request);
    bool has_other = model.has_graph();
    if constexpr (requires { model.graph_fingerprint(); }) {
      has_other |= !model.graph_fingerprint().empty();
    }
    if (has_other) return InField("hf_config", Invalid("hf_config and a graph are both given"));
    const v1::HfConfig config = model.hf_config();
    model.clear_hf_config();
    return FindOrCapture(backend, call, config, [=, &backend](v1::Graph graph) mutable {
      *ModelOf(request).mutable_graph() = std::move(graph);
      if (absl::Status status = Handle(handler, backend, call, request); !status.ok())
        call->Finish(std::move(status));
    });
  };
  return {absl::StrCat(kPlanner, method), handle};
}

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_ANSWERS_H_

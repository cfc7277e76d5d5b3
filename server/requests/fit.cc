#include "server/requests/fit.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "core/base/status.h"
#include "core/cluster/parse.h"
#include "server/requests/misses.h"
#include "server/rpc/status.h"

namespace meshplan {
namespace {

// The powers of two below `last`, and then it.
std::vector<int> Doublings(int last) {
  std::vector<int> counts;
  for (int64_t count = 1; count < last; count *= 2) counts.push_back(static_cast<int>(count));
  counts.push_back(last);
  return counts;
}

// Without the graph and the counts of its cluster.
absl::StatusOr<v1::PlanRequest> SharedOptions(const v1::FitRequest& given) {
  v1::PlanRequest request;
  if (given.has_custom_cluster()) {
    *request.mutable_custom_cluster() = given.custom_cluster();
  } else {
    RETURN_IF_ERROR(InField("device", PresetDevice(given.device()).status()));
    request.mutable_custom_cluster()->set_preset(given.device());
  }
  if (given.has_memory_budget()) request.set_memory_budget(given.memory_budget());
  if (given.has_memory_budget_bytes()) request.set_memory_budget_bytes(given.memory_budget_bytes());
  if (given.has_precision()) request.set_precision(given.precision());
  if (given.has_custom_precision()) *request.mutable_custom_precision() = given.custom_precision();
  request.set_optimizer(given.optimizer());
  request.set_micro_batches(given.micro_batches());
  request.set_per_micro_batch(given.per_micro_batch());
  request.set_compile(given.compile());
  request.set_accumulate(given.accumulate());
  request.set_batch(given.batch());
  request.set_seq(given.seq());
  request.set_target(given.target());
  request.set_time_limit(given.time_limit());
  *request.mutable_labels() = given.labels();
  return request;
}

}  // namespace

absl::StatusOr<std::vector<Request>> ReadRequests(const v1::FitRequest& given,
                                                  std::string_view tenant,
                                                  const RequestLimits& limits) {
  RETURN_IF_ERROR(CheckPositive("devices_per_node", given.devices_per_node()));
  RETURN_IF_ERROR(CheckPositive("max_devices", given.max_devices()));
  RETURN_IF_ERROR(
      InField("max_devices", CheckLimit("max_devices", given.max_devices(), limits.devices)));
  ASSIGN_OR_RETURN(v1::PlanRequest options, SharedOptions(given));
  ASSIGN_OR_RETURN(const CanonicalGraph graph, ReadGraphOf(given, limits));
  options.set_graph_fingerprint(graph.fingerprint);

  std::vector<Request> requests;
  const auto add = [&](int nodes, int devices_per_node) -> absl::Status {
    options.mutable_custom_cluster()->set_nodes(nodes);
    options.mutable_custom_cluster()->set_devices_per_node(devices_per_node);
    ASSIGN_OR_RETURN(requests.emplace_back(), ReadRequest(options, tenant, limits));
    requests.back().graph = graph;
    return absl::OkStatus();
  };
  const int in_node = std::min(given.devices_per_node(), given.max_devices());
  for (int devices : Doublings(in_node)) RETURN_IF_ERROR(add(1, devices));
  for (int nodes : Doublings(given.max_devices() / in_node)) {
    if (nodes > 1) RETURN_IF_ERROR(add(nodes, in_node));
  }
  return requests;
}

absl::StatusOr<v1::FitResponse> Tabulate(absl::Span<const SizeOutcome> outcomes) {
  v1::FitResponse response;
  Misses misses;
  for (const auto& [devices, nodes, answer] : outcomes) {
    const std::string size = absl::StrCat(devices, devices == 1 ? " device" : " devices");
    if (!answer.ok()) {
      RETURN_IF_ERROR(misses.Note(size, answer.status(), *response.mutable_warnings()));
      continue;
    }
    v1::Plan plan;
    if (!plan.ParseFromString(answer->content.summary))
      return absl::DataLossError("a damaged plan");
    for (const std::string& warning : answer->unstored)
      response.add_warnings(OnSize(size, warning));
    v1::FitRow& row = *response.add_rows();
    row.set_devices(devices);
    row.set_nodes(nodes);
    row.set_plan_id(plan.id());
    row.set_step_seconds(plan.step_seconds());
    row.set_peak_bytes(plan.peak_bytes());
    if (plan.has_tokens_per_second()) row.set_tokens_per_second(plan.tokens_per_second());
    row.set_mfu(plan.mfu());
  }
  if (response.rows().empty()) return misses.refusal();
  return response;
}

}  // namespace meshplan

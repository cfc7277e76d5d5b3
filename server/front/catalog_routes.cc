#include <cmath>
#include <utility>

#include "google/protobuf/util/time_util.h"
#include "server/front/answers.h"
#include "server/front/paging.h"
#include "server/front/routes.h"
#include "server/requests/refinements.h"
#include "server/requests/wire.h"
#include "server/rpc/status.h"

namespace meshplan {
namespace {

google::protobuf::Timestamp CreateTime(const Record& record) {
  return google::protobuf::util::TimeUtil::MillisecondsToTimestamp(
      absl::ToUnixMillis(record.created));
}

// What could not be stored as a key is not found either.
absl::StatusOr<Address> PlanAddress(const Backend& backend, const Rpc& call, std::string_view field,
                                    std::string_view id) {
  const absl::Status status = CheckName(field, id, backend.limits);
  if (status.ok()) return Address{call.caller().tenant, kPlan, id};
  return id.empty() ? status : Missing(kPlan, id);
}

// A `StoredPlan` or a `GetPlanResponse`, which have the same fields.
std::string PlanWithInfo(const Record& record) {
  v1::StoredPlan rest;
  v1::PlanInfo& info = *rest.mutable_info();
  *info.mutable_create_time() = CreateTime(record);
  for (const auto& [name, value] : record.labels) {
    v1::Label& label = *info.add_labels();
    label.set_name(name);
    label.set_value(value);
  }
  for (const std::string& report : record.runs) {
    if (!info.add_runs()->ParseFromString(report)) info.mutable_runs()->RemoveLast();
  }
  return AsField(v1::StoredPlan::kPlanFieldNumber, record.content.summary + record.content.detail) +
         rest.SerializeAsString();
}

absl::StatusOr<std::string> GetPlan(const Backend& backend, const RpcPtr& call,
                                    const v1::GetPlanRequest& request) {
  ASSIGN_OR_RETURN(const Address address, PlanAddress(backend, *call, "id", request.id()));
  ASSIGN_OR_RETURN(const bool with_detail, WantsDetail(request.view()));
  ASSIGN_OR_RETURN(const Record record, backend.records.Get(address, with_detail));
  return PlanWithInfo(record);
}

absl::StatusOr<std::string> ListPlans(const Backend& backend, const RpcPtr& call,
                                      const v1::ListPlansRequest& request) {
  std::string graph;
  if (!request.graph_fingerprint().empty()) {
    ASSIGN_OR_RETURN(graph, ReadFingerprint("graph_fingerprint", request.graph_fingerprint()));
  }
  ASSIGN_OR_RETURN(const LabelMap labels, ReadLabels(request.labels(), backend.limits));
  ASSIGN_OR_RETURN(const Page page, PageOf(request));
  ASSIGN_OR_RETURN(auto records,
                   backend.records.List({call->caller().tenant, kPlan, graph, labels}, page));
  v1::ListPlansResponse rest;
  rest.set_next_page_token(EndPage(page, records));
  std::string plans;
  for (const Record& record : records) {
    if (record.content.summary.empty()) continue;
    plans += AsField(v1::ListPlansResponse::kPlansFieldNumber, PlanWithInfo(record));
  }
  return plans + rest.SerializeAsString();
}

absl::StatusOr<std::string> DeletePlan(const Backend& backend, const RpcPtr& call,
                                       const v1::DeletePlanRequest& request) {
  ASSIGN_OR_RETURN(const Address address, PlanAddress(backend, *call, "id", request.id()));
  RETURN_IF_ERROR(backend.records.Delete(address));
  return "";
}

absl::Status CheckResults(const v1::Run& run) {
  if (!std::isfinite(run.step_seconds()) || run.step_seconds() < 0) {
    return Invalid("run.step_seconds is ", run.step_seconds(), ", but must be a positive number");
  }
  if (run.peak_bytes() < 0)
    return Invalid("run.peak_bytes is ", run.peak_bytes(), ", but must be positive");
  if (run.step_seconds() > 0 || run.peak_bytes() > 0 || run.out_of_memory())
    return absl::OkStatus();
  return Invalid("run has none of step_seconds, peak_bytes and out_of_memory");
}

absl::StatusOr<std::string> ReportRun(const Backend& backend, const RpcPtr& call,
                                      const v1::ReportRunRequest& request) {
  v1::Run run = request.run();
  run.DiscardUnknownFields();
  ASSIGN_OR_RETURN(const Address address,
                   PlanAddress(backend, *call, "plan_id", request.plan_id()));
  RETURN_IF_ERROR(CheckName("run.run_id", run.run_id(), backend.limits));
  RETURN_IF_ERROR(InField("run", CheckResults(run)));
  const absl::Status added = backend.records.AddRun(address, run.run_id(), run.SerializeAsString());
  if (absl::IsAlreadyExists(added)) {
    return absl::AlreadyExistsError(
        absl::StrCat("the run ", Quoted(run.run_id()), " was reported before, with other results"));
  }
  RETURN_IF_ERROR(added);
  RETURN_IF_ERROR(backend.results.refinements().Learn(address, run));
  return "";
}

v1::GraphInfo GraphInfoOf(const Record& record) {
  v1::GraphInfo info;
  if (info.ParseFromString(record.content.summary))
    *info.mutable_create_time() = CreateTime(record);
  return info;
}

absl::StatusOr<std::string> PutGraph(const Backend& backend, const RpcPtr& call,
                                     const v1::PutGraphRequest& request) {
  if (!request.has_graph()) return InField("graph", Invalid("graph is missing"));
  ASSIGN_OR_RETURN(const CanonicalGraph graph, ReadGraph(request.graph(), backend.limits));
  const Address address{call->caller().tenant, kGraph, graph.fingerprint};
  // The detail is read too, so that a corrupt one is replaced.
  absl::StatusOr<Record> record = backend.records.Get(address, /*with_detail=*/true);
  if (absl::IsNotFound(record.status())) {
    v1::GraphInfo info;
    info.set_fingerprint(graph.fingerprint);
    info.set_node_count(request.graph().nodes_size());
    info.set_input_count(request.graph().inputs_size());
    info.set_size_bytes(std::ssize(graph.bytes));
    const absl::Status stored =
        backend.records.Put(address, "", {info.SerializeAsString(), std::string(graph.bytes)});
    if (!absl::IsAlreadyExists(stored)) RETURN_IF_ERROR(stored);
    record = backend.records.Get(address, /*with_detail=*/false);
  }
  RETURN_IF_ERROR(record.status());
  v1::PutGraphResponse response;
  *response.mutable_info() = GraphInfoOf(*record);
  return response.SerializeAsString();
}

absl::StatusOr<std::string> GetGraph(const Backend& backend, const RpcPtr& call,
                                     const v1::GetGraphRequest& request) {
  ASSIGN_OR_RETURN(const std::string key, ReadFingerprint("fingerprint", request.fingerprint()));
  const Address address{call->caller().tenant, kGraph, key};
  ASSIGN_OR_RETURN(const Record record, backend.records.Get(address, /*with_detail=*/true));
  v1::GetGraphResponse rest;
  *rest.mutable_info() = GraphInfoOf(record);
  return AsField(v1::GetGraphResponse::kGraphFieldNumber, record.content.detail) +
         rest.SerializeAsString();
}

absl::StatusOr<std::string> ListGraphs(const Backend& backend, const RpcPtr& call,
                                       const v1::ListGraphsRequest& request) {
  ASSIGN_OR_RETURN(const Page page, PageOf(request));
  ASSIGN_OR_RETURN(auto records, backend.records.List({call->caller().tenant, kGraph}, page));
  v1::ListGraphsResponse response;
  response.set_next_page_token(EndPage(page, records));
  for (const Record& record : records) {
    if (!record.content.summary.empty()) *response.add_graphs() = GraphInfoOf(record);
  }
  return response.SerializeAsString();
}

}  // namespace

std::vector<Route> CatalogRoutes(const Backend& backend) {
  return {MakeRoute(kPlanner, "GetPlan", backend, GetPlan),
          MakeRoute(kPlanner, "ListPlans", backend, ListPlans),
          MakeRoute(kPlanner, "DeletePlan", backend, DeletePlan),
          MakeRoute(kPlanner, "ReportRun", backend, ReportRun),
          MakeModelRoute("PutGraph", backend, PutGraph),
          MakeRoute(kPlanner, "GetGraph", backend, GetGraph),
          MakeRoute(kPlanner, "ListGraphs", backend, ListGraphs)};
}

}  // namespace meshplan

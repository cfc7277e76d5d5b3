#include "server/requests/results.h"

#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "core/base/status.h"
#include "google/rpc/error_details.pb.h"
#include "server/base/sha256.h"
#include "server/convert/convert.h"
#include "server/rpc/status.h"

namespace meshplan {
namespace {

Content ContentOf(v1::Plan plan) {
  v1::Plan detail;
  detail.mutable_nodes()->Swap(plan.mutable_nodes());
  detail.mutable_timeline()->Swap(plan.mutable_timeline());
  detail.mutable_activities()->Swap(plan.mutable_activities());
  detail.set_allocated_program(plan.release_program());
  detail.set_allocated_graph(plan.release_graph());
  return {plan.SerializeAsString(), detail.SerializeAsString()};
}

}  // namespace

std::string Evidence::Digest() const {
  if (!refinement) return measured->digest;
  return absl::StrCat(measured->digest, " ", absl::StrJoin(ScalesOf(*refinement), " "));
}

Results::Results(Records& records, const worker::Build& build, absl::Duration quarantine)
    : records_(records),
      build_(absl::StrCat(build.planner(), " ", build.libtorch())),
      quarantine_(quarantine) {}

absl::StatusOr<Evidence> Results::EvidenceFor(const Request& request) {
  Evidence evidence;
  absl::Status status = [&]() -> absl::Status {
    // An analysis that is not asked to measure is the same on every server.
    if (!request.measure && !request.options.has_plan()) return absl::OkStatus();
    ASSIGN_OR_RETURN(evidence.measured, measurements_.Of(request.tenant, request.device));
    if (!request.options.has_plan()) return absl::OkStatus();
    ASSIGN_OR_RETURN(evidence.refinement,
                     refinements_.Of(request.tenant, request.options.plan().custom_cluster()));
    return absl::OkStatus();
  }();
  if (absl::IsUnavailable(status)) return status;
  if (!status.ok())
    LOG_EVERY_N_SEC(WARNING, 60) << "cannot read measurements: " << status.message();
  return evidence;
}

absl::StatusOr<std::optional<Answer>> Results::Find(const Request& request, bool with_detail) {
  ASSIGN_OR_RETURN(const Evidence evidence, EvidenceFor(request));
  for (const bool cut_short : {false, true}) {
    if (cut_short && !request.is_plan()) break;
    const std::string key = Key(request, evidence.Digest(), cut_short);
    ASSIGN_OR_RETURN(auto record, Read({request.tenant, request.kind(), key}, with_detail));
    if (record) return Answer{key, std::move(record->content), /*from_store=*/true};
  }
  const Address crash{request.tenant, kCrash, request.graph.fingerprint};
  ASSIGN_OR_RETURN(const auto record, Read(crash, /*with_detail=*/false));
  if (!record) return std::nullopt;
  if (absl::Now() < record->created + quarantine_) {
    return Refusal(record->content.summary, record->created);
  }
  records_.Delete(crash).IgnoreError();
  return std::nullopt;
}

Answer Results::AnswerOf(const Request& request, Computed computed) const {
  worker::Result& result = computed.result;
  Answer answer{.key = Key(request, computed.calibration, result.cut_short())};
  if (request.is_plan()) {
    result.mutable_plan()->set_id(answer.key);
    result.mutable_plan()->set_graph_fingerprint(request.graph.fingerprint);
    answer.content = ContentOf(std::move(*result.mutable_plan()));
  } else if (request.kind() == kSurvey) {
    answer.content.summary = result.survey().SerializeAsString();
  } else if (request.kind() == kCapture) {
    answer.content.detail = result.graph().SerializeAsString();
  } else {
    result.mutable_analysis()->set_graph_fingerprint(request.graph.fingerprint);
    answer.content.detail = result.analysis().SerializeAsString();
  }
  return answer;
}

absl::Status Results::Keep(const Request& request, Answer& answer) {
  const Address address{request.tenant, request.kind(), answer.key};
  absl::Status stored = records_.Put(address, request.graph.fingerprint, answer.content);
  if (stored.ok() || absl::IsUnavailable(stored)) return stored;
  if (absl::IsAlreadyExists(stored)) {
    // An id names one plan, and searches that were cut short can differ.
    ASSIGN_OR_RETURN(auto first, Read(address, /*with_detail=*/true));
    if (first) {
      answer.content = std::move(first->content);
      return absl::OkStatus();
    }
  }
  LOG(WARNING) << "cannot store " << answer.key << ": " << stored.message();
  answer.key.clear();
  if (request.is_plan()) answer.NoteUnstored("this plan, so its id will not open it", stored);
  return absl::OkStatus();
}

absl::Status Results::AddLabels(std::string_view tenant, const LabelMap& labels, Answer& answer) {
  if (labels.empty() || answer.key.empty()) return absl::OkStatus();
  absl::Status status = records_.AddLabels({tenant, kPlan, answer.key}, labels);
  if (absl::IsNotFound(status)) return absl::UnavailableError("the plan has just been deleted");
  if (status.ok() || absl::IsUnavailable(status)) return status;
  answer.NoteUnstored("the labels", status);
  return absl::OkStatus();
}

absl::Status Results::Quarantine(const Request& request, const absl::Status& crash) {
  const std::string& graph = request.graph.fingerprint;
  records_.Put({request.tenant, kCrash, graph}, graph, {std::string(crash.message())})
      .IgnoreError();
  return Refusal(crash.message(), absl::Now());
}

std::string Results::Key(const Request& request, std::string_view calibration,
                         bool cut_short) const {
  return Sha256(absl::StrCat(request.digest, " ", build_, " ", calibration, " ",
                             cut_short ? absl::FormatDuration(request.time_limit) : ""));
}

absl::StatusOr<std::optional<Record>> Results::Read(const Address& address, bool with_detail) {
  absl::StatusOr<Record> record = records_.Get(address, with_detail);
  if (record.ok() || absl::IsUnavailable(record.status())) return record;
  if (!absl::IsNotFound(record.status())) {
    LOG_EVERY_N_SEC(WARNING, 60) << "cannot read the store: " << record.status().message();
  }
  return std::nullopt;
}

absl::Status Results::Refusal(std::string_view reason, absl::Time since) const {
  google::rpc::ErrorInfo info;
  info.set_domain("meshplan");
  info.set_reason("GRAPH_CRASHES_WORKERS");
  const std::string end =
      absl::FormatTime(absl::RFC3339_sec, since + quarantine_, absl::UTCTimeZone());
  return WithDetail(absl::InternalError(absl::StrCat(reason, ". It is refused until ", end)), info);
}

}  // namespace meshplan

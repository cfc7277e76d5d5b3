#include "server/requests/request.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/log/check.h"
#include "absl/strings/ascii.h"
#include "core/base/status.h"
#include "core/cluster/cluster.h"
#include "core/cluster/parse.h"
#include "google/protobuf/text_format.h"
#include "server/base/sha256.h"
#include "server/convert/convert.h"
#include "server/requests/wire.h"
#include "server/rpc/status.h"

namespace meshplan {
namespace {

// Completes a request whose options have all but the time limit. These messages have no maps, so
// equal ones have equal bytes.
void AddDigest(Request& request) {
  request.digest = Sha256(absl::StrCat(Sha256(request.tenant), request.graph.fingerprint,
                                       request.options.SerializeAsString()));
}

// The worker runs a graph's operators on its own LibTorch, where those of other releases may mean
// something else. A graph written by hand has no version.
absl::Status CheckTorchVersion(std::string_view version) {
  constexpr std::string_view kReleases[] = {"2.10", "2.11", "2.12", "2.13", "2.14", "2.15", "2.16"};
  const std::string_view release = version.substr(0, version.find('.', 2));
  if (version.empty() || absl::c_linear_search(kReleases, release)) return absl::OkStatus();
  return Invalid("graph.torch_version is ", Quoted(version),
                 ", but this server reads graphs from PyTorch ", *std::begin(kReleases), " to ",
                 *std::rbegin(kReleases));
}

absl::Status CheckPins(const v1::PlanRequest& given, const GraphLimits& limits) {
  RETURN_IF_ERROR(CheckLimit("the size of pins", given.pins_size(), limits.list_length));
  for (const v1::Pin& pin : given.pins()) {
    RETURN_IF_ERROR(
        CheckLimit("the length of a pin's pattern", pin.pattern().size(), limits.name_length));
  }
  return absl::OkStatus();
}

absl::Status CheckLora(const v1::Lora& lora, const RequestLimits& limits) {
  constexpr std::string_view kTargets = "hf_config.lora.target_modules";
  RETURN_IF_ERROR(CheckPositive("hf_config.lora.rank", lora.rank()));
  if (lora.alpha() != 0) RETURN_IF_ERROR(CheckPositive("hf_config.lora.alpha", lora.alpha()));
  if (std::isnan(lora.dropout()) || lora.dropout() < 0 || lora.dropout() >= 1) {
    return Invalid("hf_config.lora.dropout is ", lora.dropout(), ", but must be from 0 to below 1");
  }
  RETURN_IF_ERROR(CheckLimit(absl::StrCat("the size of ", kTargets), lora.target_modules_size(),
                             limits.graph.list_length));
  for (const std::string& name : lora.target_modules()) {
    RETURN_IF_ERROR(CheckName(absl::StrCat("a name in ", kTargets), name, limits));
  }
  return absl::OkStatus();
}

// The request to plan for all of an offer's nodes.
absl::StatusOr<Request> ReadOffer(v1::PlanRequest plan, const v1::Offer& offer,
                                  std::string_view tenant, const RequestLimits& limits) {
  RETURN_IF_ERROR(CheckPositive("price", offer.price()));
  if (offer.has_cluster()) plan.set_cluster(offer.cluster());
  if (offer.has_custom_cluster()) *plan.mutable_custom_cluster() = offer.custom_cluster();
  ASSIGN_OR_RETURN(Request request, ReadRequest(plan, tenant, limits));
  const v1::Cluster& cluster = request.options.plan().custom_cluster();
  if (!cluster.parts().empty()) return Invalid("its nodes differ; make an offer of each kind");
  RETURN_IF_ERROR(CheckLimit("the number of nodes", cluster.nodes(), limits.offer_nodes));
  return request;
}

}  // namespace

std::string_view Request::kind() const {
  if (choice) return kChoice;
  if (options.has_plan()) return options.surveys() ? kSurvey : kPlan;
  return options.has_capture() ? kCapture : kAnalysis;
}

std::string Request::JobKey() const {
  return Sha256(absl::StrCat(digest, absl::FormatDuration(time_limit)));
}

std::string Request::Serialized() const {
  const std::string with_graph =
      AsField(v1::PlanRequest::kGraphFieldNumber, std::string(graph.bytes));
  if (!choice) return with_graph + options.plan().SerializeAsString();
  v1::ChooseRequest rest = *choice;
  rest.mutable_plan()->clear_graph_fingerprint();
  return AsField(
      worker::StoredChoice::kChoiceFieldNumber,
      AsField(v1::ChooseRequest::kPlanFieldNumber, with_graph) + rest.SerializeAsString());
}

absl::StatusOr<Request> Deserialized(std::string_view bytes, std::string_view tenant) {
  if (worker::StoredChoice stored; stored.ParseFromString(bytes) && stored.has_choice()) {
    return ReadRequest(stored.choice(), tenant, RequestLimits::None());
  }
  v1::PlanRequest plan;
  if (!plan.ParseFromString(bytes)) return absl::DataLossError("the stored request is corrupt");
  return ReadRequest(plan, tenant, RequestLimits::None());
}

absl::StatusOr<Request> ReadRequest(const v1::AnalyzeRequest& given, std::string_view tenant,
                                    const RequestLimits& limits) {
  ASSIGN_OR_RETURN(CanonicalGraph graph, ReadGraphOf(given, limits));
  const absl::StatusOr<Device> device =
      PresetDevice(given.device().empty() ? "cpu" : given.device());
  RETURN_IF_ERROR(InField("device", device.status()));
  Request request{.tenant = std::string(tenant),
                  .graph = std::move(graph),
                  .time_limit = limits.default_time_limit,
                  .device = device->name,
                  .measure = given.measure()};
  request.options.mutable_analyze()->set_device(request.device);
  request.options.mutable_analyze()->set_measure(request.measure);
  AddDigest(request);
  return request;
}

absl::StatusOr<Request> ReadRequest(const v1::PlanRequest& given, std::string_view tenant,
                                    const RequestLimits& limits) {
  ASSIGN_OR_RETURN(CanonicalGraph graph, ReadGraphOf(given, limits));
  RETURN_IF_ERROR(InField("pins", CheckPins(given, limits.graph)));
  ASSIGN_OR_RETURN(const PlanOptions options, FromProto(given));
  RETURN_IF_ERROR(InField("cluster", CheckLimit("the number of devices in cluster",
                                                options.cluster.devices(), limits.devices)));
  Request request{
      .tenant = std::string(tenant),
      .graph = std::move(graph),
      .time_limit = given.time_limit() == 0 ? limits.default_time_limit : options.time_limit,
      .device = options.cluster.device.name,
      .measure = given.measure()};
  if (request.time_limit > limits.max_time_limit) {
    return InField("time_limit",
                   Invalid("time_limit is ", given.time_limit(), ", but the limit is ",
                           absl::ToDoubleSeconds(limits.max_time_limit)));
  }
  ASSIGN_OR_RETURN(request.with_detail, WantsDetail(given.view()));
  ASSIGN_OR_RETURN(request.labels, ReadLabels(given.labels(), limits));
  v1::PlanRequest& canonical = *request.options.mutable_plan();
  canonical = ToProto(options);
  canonical.clear_time_limit();
  canonical.set_measure(request.measure);
  AddDigest(request);
  canonical.set_time_limit(absl::ToDoubleSeconds(request.time_limit));
  return request;
}

absl::StatusOr<Request> ReadRequest(const v1::ChooseRequest& given, std::string_view tenant,
                                    const RequestLimits& limits) {
  const v1::PlanRequest& plan = given.plan();
  if (plan.cluster_choice_case() != v1::PlanRequest::CLUSTER_CHOICE_NOT_SET ||
      !plan.mesh().empty() || plan.has_layout() || plan.has_residence()) {
    return InField("plan", Invalid("the offers give the clusters, so plan must have no cluster, ",
                                   "mesh, layout or residence"));
  }
  RETURN_IF_ERROR(CheckPositive("steps", static_cast<double>(given.steps())));
  if (given.deadline() != 0) RETURN_IF_ERROR(CheckPositive("deadline", given.deadline()));
  if (given.offers().empty()) return InField("offers", Invalid("offers is empty"));
  RETURN_IF_ERROR(
      InField("offers", CheckLimit("the size of offers", given.offers_size(), limits.offers)));
  Request request{.tenant = std::string(tenant), .choice = given};
  ASSIGN_OR_RETURN(request.graph, ReadGraphOf(plan, limits));
  v1::PlanRequest& shared = *request.choice->mutable_plan();
  shared.clear_graph();
  shared.set_graph_fingerprint(request.graph.fingerprint);
  for (int index = 0; v1::Offer& offer : *request.choice->mutable_offers()) {
    ASSIGN_OR_RETURN(const Request whole, ReadOffer(shared, offer, tenant, limits), "offers[",
                     index, "]: ");
    *offer.mutable_custom_cluster() = whole.options.plan().custom_cluster();
    request.time_limit = whole.time_limit;
    ++index;
  }
  shared.set_time_limit(absl::ToDoubleSeconds(request.time_limit));
  std::string text;  // Unlike its bytes, this has the labels in order.
  CHECK(google::protobuf::TextFormat::PrintToString(*request.choice, &text));
  request.digest = Sha256(Sha256(tenant) + text);
  return request;
}

absl::StatusOr<Request> PlanRequestOf(const Request& choice, int offer, int nodes) {
  v1::PlanRequest plan = choice.choice->plan();
  *plan.mutable_custom_cluster() = choice.choice->offers(offer).custom_cluster();
  plan.mutable_custom_cluster()->set_nodes(nodes);
  ASSIGN_OR_RETURN(Request request, ReadRequest(plan, choice.tenant, RequestLimits::None()));
  request.graph = choice.graph;
  return request;
}

absl::StatusOr<Request> SurveyRequestOf(const Request& choice, int offer) {
  const int nodes = choice.choice->offers(offer).custom_cluster().nodes();
  ASSIGN_OR_RETURN(Request request, PlanRequestOf(choice, offer, nodes));
  request.options.set_surveys(true);
  request.digest = Sha256(absl::StrCat(kSurvey, request.digest));
  return request;
}

absl::StatusOr<Request> ReadRequest(const v1::HfConfig& given, bool for_any_size,
                                    std::string_view tenant, const RequestLimits& limits) {
  if (given.json().empty()) return InField("hf_config", Invalid("hf_config.json is missing"));
  RETURN_IF_ERROR(InField("hf_config", CheckLimit("the length of hf_config.json",
                                                  given.json().size(), limits.config_bytes)));
  RETURN_IF_ERROR(CheckPositive("hf_config.batch", static_cast<double>(given.batch())));
  RETURN_IF_ERROR(CheckPositive("hf_config.seq", static_cast<double>(given.seq())));
  if (given.has_lora()) RETURN_IF_ERROR(InField("hf_config", CheckLora(given.lora(), limits)));
  Request request{.tenant = std::string(tenant), .time_limit = limits.default_time_limit};
  v1::HfConfig& config = *request.options.mutable_capture() = given;
  config.DiscardUnknownFields();
  if (for_any_size) {
    config.clear_batch();
    config.clear_seq();
  }
  AddDigest(request);
  request.graph.fingerprint = request.digest;  // It stands for the model in a quarantine.
  return request;
}

absl::StatusOr<CanonicalGraph> ReadGraph(const v1::Graph& given, const RequestLimits& limits) {
  RETURN_IF_ERROR(InField("graph", CheckTorchVersion(given.torch_version())));
  const absl::StatusOr<Graph> graph = FromProto(given, limits.graph);
  RETURN_IF_ERROR(InField("graph", graph.status()));
  RETURN_IF_ERROR(CheckLimit("the size of graph.notes", given.notes_size(), limits.labels));
  v1::Graph spelt = ToProto(*graph);
  for (const std::string& note : given.notes()) {
    RETURN_IF_ERROR(CheckName("a text in graph.notes", note, limits));
    spelt.add_notes(note);
  }
  std::string bytes = spelt.SerializeAsString();
  CanonicalGraph canonical{.fingerprint = Sha256(bytes)};
  canonical.bytes = std::move(bytes);
  return canonical;
}

absl::StatusOr<std::string> ReadFingerprint(std::string_view field, std::string_view given) {
  const std::string_view digits = absl::StripAsciiWhitespace(given);
  if (digits.size() == 64 && std::ranges::all_of(digits, absl::ascii_isxdigit)) {
    return absl::AsciiStrToLower(digits);
  }
  return InField(field, Invalid(field, " is ", Quoted(given), ", but must be 64 hex digits"));
}

absl::StatusOr<LabelMap> ReadLabels(const google::protobuf::Map<std::string, std::string>& given,
                                    const RequestLimits& limits) {
  RETURN_IF_ERROR(InField("labels", CheckLimit("the size of labels", given.size(), limits.labels)));
  LabelMap labels(given.begin(), given.end());
  for (const auto& [name, value] : labels) {
    RETURN_IF_ERROR(CheckName("a name in labels", name, limits));
    if (!value.empty()) RETURN_IF_ERROR(CheckName("a value in labels", value, limits));
  }
  return labels;
}

absl::StatusOr<bool> WantsDetail(v1::PlanView view) {
  if (!v1::PlanView_IsValid(view)) return InField("view", Invalid("view ", view, " is unknown"));
  return view == v1::PLAN_VIEW_FULL;
}

absl::Status CheckPositive(std::string_view field, double value) {
  if (value > 0 && std::isfinite(value)) return absl::OkStatus();
  return InField(field, Invalid(field, " is ", value, ", but must be positive"));
}

absl::Status CheckName(std::string_view field, std::string_view name, const RequestLimits& limits) {
  absl::Status status =
      CheckLimit(absl::StrCat("the length of ", field), name.size(), limits.graph.name_length);
  if (name.empty()) status = Invalid(field, " is missing");
  if (name.find('\0') != name.npos) status = Invalid(field, " has a NUL: ", Quoted(name));
  return InField(field.substr(field.rfind(' ') + 1), status);
}

}  // namespace meshplan

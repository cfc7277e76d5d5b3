#include "server/requests/request.h"

#include <algorithm>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/ascii.h"
#include "core/base/status.h"
#include "core/cluster/cluster.h"
#include "core/cluster/parse.h"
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

}  // namespace

std::string Request::JobKey() const {
  return Sha256(absl::StrCat(digest, absl::FormatDuration(time_limit)));
}

std::string Request::Serialized() const {
  return AsField(v1::PlanRequest::kGraphFieldNumber, graph.bytes) +
         options.plan().SerializeAsString();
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

absl::StatusOr<CanonicalGraph> ReadGraph(const v1::Graph& given, const RequestLimits& limits) {
  RETURN_IF_ERROR(InField("graph", CheckTorchVersion(given.torch_version())));
  const absl::StatusOr<Graph> graph = FromProto(given, limits.graph);
  RETURN_IF_ERROR(InField("graph", graph.status()));
  CanonicalGraph canonical{ToProto(*graph).SerializeAsString()};
  canonical.fingerprint = Sha256(canonical.bytes);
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

absl::Status CheckName(std::string_view field, std::string_view name, const RequestLimits& limits) {
  absl::Status status =
      CheckLimit(absl::StrCat("the length of ", field), name.size(), limits.graph.name_length);
  if (name.empty()) status = Invalid(field, " is missing");
  if (name.find('\0') != name.npos) status = Invalid(field, " has a NUL: ", Quoted(name));
  return InField(field.substr(field.rfind(' ') + 1), status);
}

}  // namespace meshplan

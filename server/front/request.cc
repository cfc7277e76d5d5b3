#include "server/front/request.h"

#include "absl/functional/function_ref.h"
#include "core/cluster/cluster.h"
#include "core/graph/status.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "server/convert/convert.h"
#include "server/rpc/sha256.h"

namespace meshplan {
namespace {

// Calls `visit` with each occurrence of a message field, as far as `bytes` is well formed.
void ForEachField(std::string_view bytes, int number,
                  absl::FunctionRef<void(std::string_view)> visit) {
  using Wire = google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream in(reinterpret_cast<const uint8_t*>(bytes.data()),
                                            static_cast<int>(bytes.size()));
  while (const uint32_t tag = in.ReadTag()) {
    if (tag != Wire::MakeTag(number, Wire::WIRETYPE_LENGTH_DELIMITED)) {
      if (!Wire::SkipField(&in, tag)) return;
    } else if (int size = 0; in.ReadVarintSizeAsInt(&size) && in.Skip(size)) {
      visit(bytes.substr(in.CurrentPosition() - size, size));
    } else {
      return;
    }
  }
}

// Counts before it parses, because an empty node is 2 bytes on the wire and over 100 in memory.
template <typename Message>
absl::StatusOr<Message> ParseWithGraph(std::string_view bytes, const GraphLimits& limits) {
  int64_t nodes = 0, inputs = 0;
  ForEachField(bytes, Message::kGraphFieldNumber, [&](std::string_view graph) {
    ForEachField(graph, v1::Graph::kNodesFieldNumber, [&](std::string_view) { ++nodes; });
    ForEachField(graph, v1::Graph::kInputsFieldNumber, [&](std::string_view) { ++inputs; });
  });
  RETURN_IF_ERROR(CheckLimit("the size of graph.nodes", nodes, limits.nodes));
  RETURN_IF_ERROR(CheckLimit("the size of graph.inputs", inputs, limits.inputs));
  Message message;
  RETURN_IF_ERROR(Parse(bytes, message));
  if (!message.has_graph()) return Invalid("graph is missing");
  return message;
}

// Completes a request whose job has all but the graph and the time limit. These messages have no
// maps, so equal ones have equal bytes.
absl::Status AddGraph(const v1::Graph& given, const GraphLimits& limits, Request& request) {
  ASSIGN_OR_RETURN(const Graph graph, FromProto(given, limits));
  worker::Job& job = request.job;
  const std::string options = job.SerializeAsString();
  v1::Graph& canonical = job.has_plan() ? *job.mutable_plan()->mutable_graph()
                                        : *job.mutable_analyze()->mutable_graph();
  canonical = ToProto(graph);
  request.graph_fingerprint = Sha256(canonical.SerializeAsString());
  request.digest = Sha256(request.graph_fingerprint + options);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Request> ReadAnalyzeRequest(std::string_view bytes, const RequestLimits& limits) {
  ASSIGN_OR_RETURN(const auto given, ParseWithGraph<v1::AnalyzeRequest>(bytes, limits.graph));
  ASSIGN_OR_RETURN(const Device device,
                   PresetDevice(given.device().empty() ? "cpu" : given.device()));
  Request request{
      .time_limit = limits.default_time_limit, .device = device.name, .measure = given.measure()};
  request.job.mutable_analyze()->set_device(device.name);
  request.job.mutable_analyze()->set_measure(request.measure);
  RETURN_IF_ERROR(AddGraph(given.graph(), limits.graph, request));
  return request;
}

absl::StatusOr<Request> ReadPlanRequest(std::string_view bytes, const RequestLimits& limits) {
  ASSIGN_OR_RETURN(const auto given, ParseWithGraph<v1::PlanRequest>(bytes, limits.graph));
  RETURN_IF_ERROR(CheckLimit("the size of pins", given.pins_size(), limits.graph.list_length));
  for (const v1::Pin& pin : given.pins()) {
    RETURN_IF_ERROR(CheckLimit("the length of a pin's pattern", pin.pattern().size(),
                               limits.graph.name_length));
  }
  ASSIGN_OR_RETURN(const PlanOptions options, FromProto(given));
  RETURN_IF_ERROR(
      CheckLimit("the number of devices in cluster", options.cluster.devices(), limits.devices));
  Request request{.device = options.cluster.device.name, .measure = given.measure()};
  request.time_limit = given.time_limit() == 0 ? limits.default_time_limit : options.time_limit;
  if (request.time_limit > limits.max_time_limit) {
    return Invalid("time_limit is ", given.time_limit(), ", but the limit is ",
                   absl::ToDoubleSeconds(limits.max_time_limit));
  }
  ASSIGN_OR_RETURN(request.with_program, WithProgram(given.view()));
  v1::PlanRequest& canonical = *request.job.mutable_plan();
  canonical = ToProto(options);
  canonical.clear_time_limit();
  canonical.set_measure(request.measure);
  RETURN_IF_ERROR(AddGraph(given.graph(), limits.graph, request));
  canonical.set_time_limit(absl::ToDoubleSeconds(request.time_limit));
  return request;
}

absl::Status Parse(std::string_view bytes, google::protobuf::MessageLite& message) {
  if (message.ParseFromString(bytes)) return absl::OkStatus();
  return Invalid("the message is no valid ", message.GetTypeName(),
                 ": it is malformed, nested too deeply, or has text that is not UTF-8");
}

absl::StatusOr<bool> WithProgram(v1::PlanView view) {
  if (!v1::PlanView_IsValid(view)) return Invalid("view ", view, " is unknown");
  return view == v1::PLAN_VIEW_FULL;
}

}  // namespace meshplan

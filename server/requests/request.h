// Validates requests and brings them into one spelling, whose hash is the key of their job and of
// their stored result.

#ifndef MESHPLAN_SERVER_REQUESTS_REQUEST_H_
#define MESHPLAN_SERVER_REQUESTS_REQUEST_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/time/time.h"
#include "core/base/status.h"
#include "server/requests/limits.h"
#include "server/rpc/status.h"
#include "server/store/records.h"
#include "server/worker/worker.pb.h"

namespace meshplan {

// A valid graph in its canonical spelling.
struct CanonicalGraph {
  // Copies share them. Empty until it is read, if a request gives only its fingerprint.
  absl::Cord bytes;
  std::string fingerprint;
};

// A valid request that needs a job. Those that mean the same are equal, however they were spelt.
struct Request {
  std::string tenant;
  CanonicalGraph graph;
  worker::Job options;  // Without the graph, and without what the tenant has measured or reported.
  // In place of `options`, for a job that makes other requests. It names the graph by fingerprint.
  std::optional<v1::ChooseRequest> choice;
  // The SHA-256 of all that, but for the time limit, which matters only to a plan that it cuts
  // short.
  std::string digest;
  absl::Duration time_limit;
  std::string device;
  bool measure = false;

  // These are the caller's own, and no part of its job.
  bool with_detail = true;
  LabelMap labels;

  std::string_view kind() const;  // Of the record that answers it.
  bool is_plan() const { return kind() == kPlan; }
  std::string JobKey() const;
  // Of a plan or a choice: what `Deserialized` makes this job of again, in any later version.
  std::string Serialized() const;
};

absl::StatusOr<Request> Deserialized(std::string_view bytes, std::string_view tenant);

// Each validates. An INVALID_ARGUMENT names the field or node.
absl::StatusOr<Request> ReadRequest(const v1::AnalyzeRequest& given, std::string_view tenant,
                                    const RequestLimits& limits);
absl::StatusOr<Request> ReadRequest(const v1::PlanRequest& given, std::string_view tenant,
                                    const RequestLimits& limits);
absl::StatusOr<Request> ReadRequest(const v1::ChooseRequest& given, std::string_view tenant,
                                    const RequestLimits& limits);
// To capture the model. With `for_any_size`, the batch and the length are checked and left out.
absl::StatusOr<Request> ReadRequest(const v1::HfConfig& given, bool for_any_size,
                                    std::string_view tenant, const RequestLimits& limits);
absl::StatusOr<CanonicalGraph> ReadGraph(const v1::Graph& given, const RequestLimits& limits);
absl::StatusOr<std::string> ReadFingerprint(std::string_view field, std::string_view given);
absl::StatusOr<LabelMap> ReadLabels(const google::protobuf::Map<std::string, std::string>& given,
                                    const RequestLimits& limits);
absl::StatusOr<bool> WantsDetail(v1::PlanView view);
absl::Status CheckPositive(std::string_view field, double value);
// For what is stored as text, such as an id.
absl::Status CheckName(std::string_view field, std::string_view name, const RequestLimits& limits);

// The parts of a choice: the plan for so many of an offer's nodes, and the survey of all of them.
absl::StatusOr<Request> PlanRequestOf(const Request& choice, int offer, int nodes);
absl::StatusOr<Request> SurveyRequestOf(const Request& choice, int offer);

// Of a request that has either a `graph` or a `graph_fingerprint`.
template <typename Message>
absl::StatusOr<CanonicalGraph> ReadGraphOf(const Message& given, const RequestLimits& limits) {
  if (given.has_graph() != given.graph_fingerprint().empty()) {
    return InField(
        "graph", Invalid(given.has_graph() ? "graph and graph_fingerprint are both given; give one"
                                           : "graph is missing, and so is graph_fingerprint"));
  }
  if (given.has_graph()) return ReadGraph(given.graph(), limits);
  CanonicalGraph graph;
  ASSIGN_OR_RETURN(graph.fingerprint,
                   ReadFingerprint("graph_fingerprint", given.graph_fingerprint()));
  return graph;
}

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_REQUESTS_REQUEST_H_

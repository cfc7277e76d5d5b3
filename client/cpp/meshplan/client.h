// The C++ client of a meshplan server, for schedulers. It needs gRPC and the API's messages, and no
// LibTorch.

#ifndef MESHPLAN_CLIENT_CPP_MESHPLAN_CLIENT_H_
#define MESHPLAN_CLIENT_CPP_MESHPLAN_CLIENT_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "meshplan/v1/planner.pb.h"

namespace grpc {
class Channel;
}

namespace meshplan {

struct ClientOptions {
  // "HOST:PORT", "unix:PATH", or "dns:///HOST:PORT" to spread calls over replicas.
  std::string address;
  std::string token;
  // The paths of PEM files: the authority of the server's certificate, and the client's own.
  std::string tls_ca, tls_cert, tls_key;
  // Without those, a token goes to another machine under TLS with the system's authorities. This
  // sends it in the clear.
  bool insecure = false;
  // How long after its first failure a call is still tried again.
  absl::Duration retry_for = absl::Seconds(15);
  absl::Duration timeout = absl::InfiniteDuration();  // Of a call, with its retries.

  // From MESHPLAN_SERVER, MESHPLAN_TOKEN, MESHPLAN_TLS_CA and so on.
  static ClientOptions FromEnvironment();
};

// Calls a meshplan server. planner.proto describes the methods. It retries UNAVAILABLE and errors
// with `RetryInfo`, and nothing else. An error's details are its status's payloads. Thread-safe.
class Client {
 public:
  // It connects on the first call.
  static absl::StatusOr<Client> Create(ClientOptions options);

  absl::StatusOr<v1::AnalyzeResponse> Analyze(const v1::AnalyzeRequest& request) const;
  absl::StatusOr<v1::PlanResponse> Plan(const v1::PlanRequest& request) const;
  absl::StatusOr<v1::PlanResponse> Estimate(const v1::PlanRequest& request) const;
  absl::StatusOr<v1::FitResponse> Fit(const v1::FitRequest& request) const;
  absl::StatusOr<v1::ChooseResponse> Choose(const v1::ChooseRequest& request) const;

  // Returns the operation's name.
  absl::StatusOr<std::string> StartPlan(const v1::PlanRequest& request) const;
  // Waits for what `Plan` would have returned, and reports the progress about once a second.
  absl::StatusOr<v1::PlanResponse> AwaitPlan(
      std::string_view name, const std::function<void(const v1::Progress&)>& report = {}) const;
  absl::Status CancelOperation(std::string_view name) const;

  absl::StatusOr<v1::GetPlanResponse> GetPlan(const v1::GetPlanRequest& request) const;
  absl::StatusOr<v1::ListPlansResponse> ListPlans(const v1::ListPlansRequest& request) const;
  absl::Status DeletePlan(const v1::DeletePlanRequest& request) const;
  absl::Status ReportRun(const v1::ReportRunRequest& request) const;

  absl::StatusOr<v1::PutGraphResponse> PutGraph(const v1::PutGraphRequest& request) const;
  absl::StatusOr<v1::GetGraphResponse> GetGraph(const v1::GetGraphRequest& request) const;
  absl::StatusOr<v1::ListGraphsResponse> ListGraphs(const v1::ListGraphsRequest& request) const;

 private:
  using Message = google::protobuf::MessageLite;

  Client(ClientOptions options, std::shared_ptr<grpc::Channel> channel);

  template <typename Response>
  absl::StatusOr<Response> Call(std::string_view method, const Message& request) const;
  absl::Status Call(const std::string& path, const Message& request, Message& response,
                    absl::Time deadline) const;

  ClientOptions options_;
  std::shared_ptr<grpc::Channel> channel_;
};

// If the error is that no plan fits, the budget with which the same request succeeds.
std::optional<int64_t> SmallestBudget(const absl::Status& status);

}  // namespace meshplan

#endif  // MESHPLAN_CLIENT_CPP_MESHPLAN_CLIENT_H_

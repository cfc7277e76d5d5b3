#include "meshplan/client.h"

#include <arpa/inet.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <utility>

#include "absl/random/random.h"
#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "google/protobuf/empty.pb.h"
#include "google/rpc/error_details.pb.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/proto_utils.h"

namespace meshplan {
namespace {

constexpr char kOperations[] = "/google.longrunning.Operations/";

std::string Variable(const char* name) {
  return std::string(absl::StripAsciiWhitespace(absl::NullSafeStringView(std::getenv(name))));
}

bool IsLocal(std::string_view address) {
  const std::string host(absl::StripPrefix(address.substr(0, address.rfind(':')), "dns:///"));
  in_addr number{};
  if (inet_pton(AF_INET, host.c_str(), &number) == 1) return ntohl(number.s_addr) >> 24 == 127;
  return address.starts_with("unix:") || host == "localhost" || host == "[::1]";
}

absl::Status ReadPem(const std::string& path, std::string& pem) {
  if (path.empty()) return absl::OkStatus();
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  pem = text.str();
  if (pem.find("-----BEGIN ") != std::string::npos) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(path, " cannot be read, or is not in PEM format"));
}

absl::Status StatusOf(const google::rpc::Status& proto) {
  absl::Status status(static_cast<absl::StatusCode>(proto.code()), proto.message());
  for (const auto& detail : proto.details()) {
    status.SetPayload(detail.type_url(), absl::Cord(detail.value()));
  }
  return status;
}

absl::Status StatusOf(const grpc::Status& status) {
  google::rpc::Status proto;
  if (!proto.ParseFromString(status.error_details())) proto.Clear();
  proto.set_code(status.error_code());
  proto.set_message(status.error_message());
  return StatusOf(proto);
}

template <typename Detail>
std::optional<Detail> DetailOf(const absl::Status& status) {
  Detail detail;
  const auto payload =
      status.GetPayload(absl::StrCat("type.googleapis.com/", detail.GetTypeName()));
  if (payload && detail.ParseFromString(*payload)) return detail;
  return std::nullopt;
}

// Nothing if the call is not to be repeated. gRPC's own retries cannot do this: they end after five
// attempts, and go by the code alone, so they cannot tell a full queue from a request too large.
std::optional<absl::Duration> RetryDelay(const absl::Status& status, int failures) {
  if (const auto info = DetailOf<google::rpc::RetryInfo>(status)) {
    return absl::Seconds(info->retry_delay().seconds()) +
           absl::Nanoseconds(info->retry_delay().nanos());
  }
  if (absl::IsUnavailable(status)) return absl::Milliseconds(100 << std::min(failures, 3));
  return std::nullopt;
}

}  // namespace

ClientOptions ClientOptions::FromEnvironment() {
  ClientOptions options{Variable("MESHPLAN_SERVER"), Variable("MESHPLAN_TOKEN"),
                        Variable("MESHPLAN_TLS_CA"), Variable("MESHPLAN_TLS_CERT"),
                        Variable("MESHPLAN_TLS_KEY")};
  if (!absl::SimpleAtob(Variable("MESHPLAN_INSECURE"), &options.insecure)) options.insecure = false;
  return options;
}

absl::StatusOr<Client> Client::Create(ClientOptions options) {
  if (options.address.empty()) return absl::InvalidArgumentError("the server's address is missing");
  if (!std::ranges::all_of(options.token, absl::ascii_isprint)) {
    return absl::InvalidArgumentError("the token has characters other than printable ASCII");
  }
  if (options.tls_cert.empty() != options.tls_key.empty()) {
    return absl::InvalidArgumentError("tls_cert and tls_key go together, but only one is given");
  }
  grpc::SslCredentialsOptions tls;
  absl::Status status = ReadPem(options.tls_ca, tls.pem_root_certs);
  status.Update(ReadPem(options.tls_cert, tls.pem_cert_chain));
  status.Update(ReadPem(options.tls_key, tls.pem_private_key));
  if (!status.ok()) return status;

  const bool is_local = IsLocal(options.address);
  const bool uses_tls = !options.tls_ca.empty() || !options.tls_cert.empty() ||
                        (!options.token.empty() && !is_local && !options.insecure);
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(256 << 20);
  arguments.SetLoadBalancingPolicyName("round_robin");
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, !is_local);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  auto channel = grpc::CreateCustomChannel(
      options.address, uses_tls ? grpc::SslCredentials(tls) : grpc::InsecureChannelCredentials(),
      arguments);
  return Client(std::move(options), std::move(channel));
}

Client::Client(ClientOptions options, std::shared_ptr<grpc::Channel> channel)
    : options_(std::move(options)), channel_(std::move(channel)) {}

absl::Status Client::Call(const std::string& path, const Message& request, Message& response,
                          absl::Time deadline) const {
  grpc::TemplatedGenericStub<Message, Message> stub(channel_);
  absl::BitGen random;
  absl::Time give_up = deadline;
  for (int failures = 0;; ++failures) {
    grpc::ClientContext context;
    if (deadline != absl::InfiniteFuture()) context.set_deadline(absl::ToChronoTime(deadline));
    if (!options_.token.empty()) context.AddMetadata("authorization", "Bearer " + options_.token);
    absl::Status status;
    absl::Notification answered;
    stub.UnaryCall(&context, path, {}, &request, &response, [&](const grpc::Status& answer) {
      status = StatusOf(answer);
      answered.Notify();
    });
    answered.WaitForNotification();

    give_up = std::min(give_up, absl::Now() + options_.retry_for);
    const std::optional<absl::Duration> delay = RetryDelay(status, failures);
    if (!delay || absl::Now() + *delay >= give_up) return status;
    absl::SleepFor(*delay * absl::Uniform(random, 1.0, 1.5));  // So that callers spread out.
  }
}

template <typename Response>
absl::StatusOr<Response> Client::Call(std::string_view method, const Message& request) const {
  Response response;
  absl::Status status = Call(absl::StrCat("/meshplan.v1.Planner/", method), request, response,
                             absl::Now() + options_.timeout);
  if (!status.ok()) return status;
  return response;
}

absl::StatusOr<v1::AnalyzeResponse> Client::Analyze(const v1::AnalyzeRequest& request) const {
  return Call<v1::AnalyzeResponse>("Analyze", request);
}

absl::StatusOr<v1::PlanResponse> Client::Plan(const v1::PlanRequest& request) const {
  return Call<v1::PlanResponse>("Plan", request);
}

absl::StatusOr<v1::PlanResponse> Client::Estimate(const v1::PlanRequest& request) const {
  return Call<v1::PlanResponse>("Estimate", request);
}

absl::StatusOr<v1::FitResponse> Client::Fit(const v1::FitRequest& request) const {
  return Call<v1::FitResponse>("Fit", request);
}

absl::StatusOr<v1::ChooseResponse> Client::Choose(const v1::ChooseRequest& request) const {
  return Call<v1::ChooseResponse>("Choose", request);
}

absl::StatusOr<v1::GetPlanResponse> Client::GetPlan(const v1::GetPlanRequest& request) const {
  return Call<v1::GetPlanResponse>("GetPlan", request);
}

absl::StatusOr<v1::ListPlansResponse> Client::ListPlans(const v1::ListPlansRequest& request) const {
  return Call<v1::ListPlansResponse>("ListPlans", request);
}

absl::StatusOr<v1::PutGraphResponse> Client::PutGraph(const v1::PutGraphRequest& request) const {
  return Call<v1::PutGraphResponse>("PutGraph", request);
}

absl::StatusOr<v1::GetGraphResponse> Client::GetGraph(const v1::GetGraphRequest& request) const {
  return Call<v1::GetGraphResponse>("GetGraph", request);
}

absl::StatusOr<v1::ListGraphsResponse> Client::ListGraphs(
    const v1::ListGraphsRequest& request) const {
  return Call<v1::ListGraphsResponse>("ListGraphs", request);
}

absl::Status Client::DeletePlan(const v1::DeletePlanRequest& request) const {
  return Call<v1::DeletePlanResponse>("DeletePlan", request).status();
}

absl::Status Client::ReportRun(const v1::ReportRunRequest& request) const {
  return Call<v1::ReportRunResponse>("ReportRun", request).status();
}

absl::StatusOr<std::string> Client::StartPlan(const v1::PlanRequest& request) const {
  const auto operation = Call<google::longrunning::Operation>("StartPlan", request);
  if (!operation.ok()) return operation.status();
  return operation->name();
}

absl::StatusOr<v1::PlanResponse> Client::AwaitPlan(
    std::string_view name, const std::function<void(const v1::Progress&)>& report) const {
  google::longrunning::WaitOperationRequest request;
  request.set_name(name);
  request.mutable_timeout()->set_seconds(1);
  google::longrunning::Operation operation;
  for (const absl::Time deadline = absl::Now() + options_.timeout; !operation.done();) {
    absl::Status status =
        Call(absl::StrCat(kOperations, "WaitOperation"), request, operation, deadline);
    if (!status.ok()) return status;
    if (v1::Progress progress; report && operation.metadata().UnpackTo(&progress)) report(progress);
  }
  if (operation.has_error()) return StatusOf(operation.error());
  if (v1::PlanResponse response; operation.response().UnpackTo(&response)) return response;
  return absl::InternalError("the operation's response is no PlanResponse");
}

absl::Status Client::CancelOperation(std::string_view name) const {
  google::longrunning::CancelOperationRequest request;
  request.set_name(name);
  google::protobuf::Empty response;
  return Call(absl::StrCat(kOperations, "CancelOperation"), request, response,
              absl::Now() + options_.timeout);
}

std::optional<int64_t> SmallestBudget(const absl::Status& status) {
  const auto infeasible = DetailOf<v1::Infeasible>(status);
  return infeasible ? std::optional(infeasible->min_memory_budget()) : std::nullopt;
}

}  // namespace meshplan

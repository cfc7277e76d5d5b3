#include "server/front/router.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "grpcpp/impl/server_callback_handlers.h"
#include "grpcpp/impl/service_type.h"
#include "server/base/log.h"
#include "server/base/random_name.h"
#include "server/rpc/status.h"

namespace meshplan {
namespace {

constexpr char kRequestId[] = "x-request-id";
// Parsing takes a hundred times a request's size in memory. So few threads read large requests,
// and small ones do not wait behind them.
constexpr int64_t kLargeRequestBytes = 64 << 10;
constexpr int64_t kCallBytes = 16 << 10;  // About what gRPC holds for any call.
constexpr int kThreadsForLarge = 2, kThreadsForSmall = 8;

// The caller's own, if it can stand in a header.
std::string RequestId(const grpc::CallbackServerContext& context) {
  const std::string_view given = HeaderOf(context.client_metadata(), kRequestId);
  const bool fits = given.size() <= 128 && std::ranges::all_of(given, absl::ascii_isgraph);
  return fits && !given.empty() ? std::string(given) : RandomName();
}

absl::LogSeverity SeverityOf(absl::StatusCode code) {
  using enum absl::StatusCode;
  const bool is_fault = code == kInternal || code == kDataLoss || code == kUnknown;
  return is_fault ? absl::LogSeverity::kError : absl::LogSeverity::kInfo;
}

}  // namespace

// On the wire, a unary call is a stream of one message. It keeps itself alive until gRPC is done.
class Router::Reactor final : public grpc::ServerWriteReactor<grpc::ByteBuffer>, public Rpc {
 public:
  Reactor(grpc::CallbackServerContext& context, std::string_view method, Caller caller,
          Executor& executor, Metrics& metrics)
      : method_(method),
        id_(RequestId(context)),
        caller_(std::move(caller)),
        executor_(executor),
        metrics_(metrics),
        deadline_(absl::FromChrono(context.deadline())) {
    context.AddTrailingMetadata(kRequestId, id_);
  }

  void Begin(std::shared_ptr<Reactor> self, grpc::ByteBuffer& request) {
    const std::scoped_lock lock(mutex_);
    self_ = std::move(self);
    request_.Swap(&request);
  }

  const Caller& caller() const override { return caller_; }

  std::string TakeRequest() override {
    grpc::Slice slice;
    const bool is_read = request_.DumpToSingleSlice(&slice).ok();
    request_.Clear();
    return is_read ? std::string(slice.begin(), slice.end()) : "";
  }

  void Update(std::string_view message) override {
    const std::scoped_lock lock(mutex_);
    if (status_) return;
    unsent_.emplace(message.data(), message.size());
    Flush();
  }

  void Finish(const absl::StatusOr<std::string>& response) override {
    std::vector<std::function<void()>> callbacks;
    {
      const std::scoped_lock lock(mutex_);
      End(response);
      callbacks.swap(on_end_);
    }
    for (const auto& callback : callbacks) callback();
  }

  void OnEnd(std::function<void()> callback) override {
    {
      const std::scoped_lock lock(mutex_);
      if (!status_) return on_end_.push_back(std::move(callback));
    }
    callback();
  }

  void Resume(std::function<void()> task) override { executor_.Post(std::move(task)); }

  void NoteJob(std::string_view job) override {
    const std::scoped_lock lock(mutex_);
    job_ = job;
  }

 private:
  void OnCancel() override {
    using enum absl::StatusCode;
    // The caller's clock may run out a moment before this one.
    const bool is_late = absl::Now() + absl::Milliseconds(20) >= deadline_;
    Finish(absl::Status(is_late ? kDeadlineExceeded : kCancelled, ""));
  }

  void OnWriteDone(bool) override {
    const std::scoped_lock lock(mutex_);
    is_writing_ = false;
    Flush();
  }

  void OnDone() override {
    std::shared_ptr<Reactor> last;
    const std::scoped_lock lock(mutex_);
    last.swap(self_);
  }

  void End(const absl::StatusOr<std::string>& response) {
    if (status_) return;
    status_ = response.status();
    unsent_.reset();
    if (response.ok()) unsent_.emplace(*response);
    Account();
    Flush();
  }

  void Flush() {
    if (is_writing_ || (!unsent_ && !status_)) return;
    is_writing_ = true;  // For good, once the status is on its way.
    if (!unsent_) return ServerWriteReactor::Finish(ToGrpc(*status_));
    written_ = grpc::ByteBuffer(&*unsent_, 1);
    unsent_.reset();
    status_ ? StartWriteAndFinish(&written_, {}, grpc::Status::OK) : StartWrite(&written_);
  }

  void Account() const {
    const std::string method(method_), code = absl::StatusCodeToString(status_->code());
    const double seconds = absl::ToDoubleSeconds(absl::Now() - start_);
    metrics_.calls.Add({{"method", method}, {"code", code}}).Increment();
    metrics_.call_seconds.Add({{"method", method}}, Metrics::kSeconds).Observe(seconds);
    Log(SeverityOf(status_->code()), "call",
        {{"request_id", id_},
         {"method", method},
         {"tenant", caller_.tenant},
         {"job", job_},
         {"code", code},
         {"seconds", seconds},
         {"error", status_->message()}});
  }

  const std::string_view method_;
  const std::string id_;
  const Caller caller_;
  Executor& executor_;
  Metrics& metrics_;
  const absl::Time start_ = absl::Now(), deadline_;
  grpc::ByteBuffer request_;

  std::mutex mutex_;  // Guards all below.
  std::shared_ptr<Reactor> self_;
  std::string job_;
  std::vector<std::function<void()>> on_end_;
  std::optional<absl::Status> status_;
  std::optional<grpc::Slice> unsent_;
  grpc::ByteBuffer written_;
  bool is_writing_ = false;
};

// It adds its methods as generated code does, but one by one.
class Router::Service final : public grpc::Service {
 public:
  void Add(Router& router, const Route& route) {
    using grpc::internal::RpcMethod, grpc::internal::RpcServiceMethod;
    using Handler =
        grpc::internal::CallbackServerStreamingHandler<grpc::ByteBuffer, grpc::ByteBuffer>;
    const auto begin = [&router, &route](auto* context, const grpc::ByteBuffer* request) {
      // gRPC makes no further use of the request, but would keep it to the call's end.
      return router.Begin(route, *context, const_cast<grpc::ByteBuffer&>(*request));
    };
    AddMethod(new RpcServiceMethod(route.path.c_str(), RpcMethod::SERVER_STREAMING, nullptr));
    MarkMethodRawCallback(count_++, new Handler(begin));
  }

 private:
  int count_ = 0;
};

Router::Router(std::vector<Route> routes, const Authenticator& authenticator,
               int64_t max_backlog_bytes, Metrics& metrics)
    : routes_(std::move(routes)),
      authenticator_(authenticator),
      max_backlog_bytes_(max_backlog_bytes),
      metrics_(metrics),
      small_(kThreadsForSmall),
      large_(kThreadsForLarge) {
  for (const Route& route : routes_) {
    std::unique_ptr<Service>& service = services_[route.path.substr(0, route.path.rfind('/'))];
    if (service == nullptr) service = std::make_unique<Service>();
    service->Add(*this, route);
  }
}

Router::~Router() = default;

std::vector<grpc::Service*> Router::services() const {
  std::vector<grpc::Service*> all;
  all.reserve(services_.size());
  for (const auto& [name, service] : services_) all.push_back(service.get());
  return all;
}

Router::Reactor* Router::Begin(const Route& route, grpc::CallbackServerContext& context,
                               grpc::ByteBuffer& request) {
  const absl::StatusOr<Caller> caller = authenticator_.Identify(
      CredentialsOf(context.client_metadata(), context.auth_context().get()));
  const std::string_view method = std::string_view(route.path).substr(route.path.rfind('/') + 1);
  const auto call =
      std::make_shared<Reactor>(context, method, caller.value_or(Caller{}), small_, metrics_);
  const auto bytes = static_cast<int64_t>(request.Length());
  call->Begin(call, request);
  Executor& executor = bytes > kLargeRequestBytes ? large_ : small_;
  if (!caller.ok()) {
    call->Finish(caller.status());
  } else if (executor.backlog() > max_backlog_bytes_) {
    call->Finish(Busy("too many requests wait to be read", absl::Seconds(1)));
  } else {
    const auto handle = [call, &route] {
      if (absl::Status status = route.handle(call); !status.ok()) call->Finish(std::move(status));
    };
    executor.Post(handle, std::max(bytes, kCallBytes));
  }
  return call.get();
}

absl::Status CheckAtGate(const Authenticator& authenticator, Metrics& metrics,
                         std::string_view method, const Credentials& proof) {
  absl::Status status = authenticator.Identify(proof).status();
  if (status.ok()) return status;
  // A stranger chooses the method's name, so it is no label.
  metrics.calls.Add({{"method", "any"}, {"code", "UNAUTHENTICATED"}}).Increment();
  Log(absl::LogSeverity::kInfo, "refused a call",
      {{"method", method.substr(0, 200)}, {"error", status.message()}});
  return status;
}

}  // namespace meshplan

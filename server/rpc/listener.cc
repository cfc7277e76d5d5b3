#include "server/rpc/listener.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <optional>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "grpcpp/generic/callback_generic_service.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"

namespace meshplan {
namespace {

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  return signals;
}

std::optional<std::string> SocketPath(std::string_view address) {
  if (!absl::ConsumePrefix(&address, "unix:")) return std::nullopt;
  return std::string(absl::StripPrefix(address, "//"));
}

// gRPC would unlink the socket of a running server, and take its place.
absl::Status CheckSocketIsFree(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.empty() || path.size() >= sizeof address.sun_path) {
    return Invalid("the path of a socket must have 1 to ", sizeof address.sun_path - 1, " bytes");
  }
  path.copy(address.sun_path, path.size());
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  const bool in_use = connect(probe, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
  close(probe);
  return in_use ? absl::UnavailableError("another server is listening there") : absl::OkStatus();
}

absl::StatusOr<std::pair<std::string, int>> HostAndPort(const ListenOptions& options) {
  const size_t colon = options.address.rfind(':');
  int port = 0;
  if (colon == 0 || colon == std::string::npos ||
      !absl::SimpleAtoi(options.address.substr(colon + 1), &port) || port < 0 || port > 65535) {
    return Invalid("it is neither HOST:PORT nor unix:PATH");
  }
  std::string host = options.address.substr(0, colon);
  // gRPC is content with one of a name's addresses, so two servers could share this one.
  if (host == "localhost") host = "127.0.0.1";
  return std::pair(host, port);
}

// Reflection is a plugin, which joins every server of a program that links it.
class WithoutPlugins final : public grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments*) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    plugins->clear();
  }
};

// Without services, it serves only health checks. It returns the address that was bound.
absl::StatusOr<std::pair<std::unique_ptr<grpc::Server>, std::string>> Bind(
    const ListenOptions& options, const std::vector<grpc::Service*>& services) {
  const std::string context = absl::StrCat("cannot listen on ", Quoted(options.address), ": ");
  const std::optional<std::string> path = SocketPath(options.address);
  std::string host;
  int port = 0;
  if (path) {
    RETURN_IF_ERROR(CheckSocketIsFree(*path), context);
  } else {
    ASSIGN_OR_RETURN(std::tie(host, port), HostAndPort(options), context);
  }
  const auto address = [&] { return path ? options.address : absl::StrCat(host, ":", port); };
  ASSIGN_OR_RETURN(const auto credentials, CredentialsToListen(address(), options.security),
                   context);

  grpc::EnableDefaultHealthCheckService(true);
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address(), credentials, &port);
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Pings find callers whose machines have gone, so that their jobs stop.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 60'000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 10'000);
  builder.SetMaxReceiveMessageSize(options.max_request_bytes);
  builder.SetMaxSendMessageSize(options.max_response_bytes);
  for (grpc::Service* service : services) builder.RegisterService(service);
  if (services.empty()) {
    static auto* const unimplemented = new grpc::CallbackGenericService;
    builder.RegisterCallbackGenericService(unimplemented);
    builder.SetOption(std::make_unique<WithoutPlugins>());
  }
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) {
    return absl::UnavailableError(absl::StrCat(
        context, "it is in use, or cannot be bound",
        options.security.key.empty() ? "" : ", or the TLS key is not the certificate's"));
  }
  server->GetHealthCheckService()->SetServingStatus("liveness", true);
  return std::pair(std::move(server), address());
}

}  // namespace

void Listener::HoldSignals() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // Whoever read the output may have gone.
}

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(
    const ListenOptions& options, const std::vector<grpc::Service*>& services,
    const std::string& service_name) {
  std::vector<std::unique_ptr<grpc::Server>> servers;
  std::string report;
  if (!options.health_address.empty()) {
    const ListenOptions health{.address = options.health_address,
                               .security = {.insecure = true},
                               .max_request_bytes = 1024};
    ASSIGN_OR_RETURN(auto bound, Bind(health, {}));
    servers.push_back(std::move(bound.first));
    report = absl::StrCat("health on ", bound.second, "\n");
  }
  ASSIGN_OR_RETURN(auto bound, Bind(options, services));
  servers.push_back(std::move(bound.first));

  std::unique_ptr<Listener> listener(new Listener(options, service_name));
  listener->servers_ = std::move(servers);
  listener->SetReady(true);
  std::cout << "listening on " << bound.second << '\n' << report << std::flush;
  return listener;
}

Listener::Listener(ListenOptions options, std::string service_name)
    : options_(std::move(options)), service_name_(std::move(service_name)) {}

Listener::~Listener() {
  for (const std::unique_ptr<grpc::Server>& server : servers_) {
    server->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(1));
  }
  RemoveSocket();
}

bool Listener::SetReady(bool is_ready) {
  const std::scoped_lock lock(mutex_);
  is_ready = is_ready && !is_stopping_;
  if (std::exchange(is_ready_, is_ready) == is_ready) return is_ready;
  for (const std::unique_ptr<grpc::Server>& server : servers_) {
    server->GetHealthCheckService()->SetServingStatus("", is_ready);
    server->GetHealthCheckService()->SetServingStatus(service_name_, is_ready);
  }
  return is_ready;
}

bool Listener::WaitForStop() {
  const sigset_t signals = StopSignals();
  // PR_SET_PDEATHSIG would fire as soon as the thread that spawned this process ends.
  constexpr timespec kPollInterval{.tv_nsec = 200'000'000};
  bool signalled = false;
  while (!signalled && (options_.owner == 0 || getppid() == options_.owner)) {
    signalled = sigtimedwait(&signals, nullptr, &kPollInterval) > 0;
  }
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  SetReady(false);
  return signalled;
}

void Listener::RemoveSocket() const {
  const std::optional<std::string> path = SocketPath(options_.address);
  if (!path || options_.owner == 0) return;
  unlink(path->c_str());
  rmdir(std::filesystem::path(*path).parent_path().c_str());
}

}  // namespace meshplan

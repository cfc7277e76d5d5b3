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
#include "core/graph/status.h"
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

}  // namespace

void Listener::HoldSignals() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // Whoever read the output may have gone.
}

absl::StatusOr<std::unique_ptr<Listener>> Listener::Start(const ListenOptions& options,
                                                          grpc::Service& service,
                                                          const std::string& service_name) {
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
  builder.SetMaxReceiveMessageSize(options.max_request_bytes);
  builder.SetMaxSendMessageSize(options.max_response_bytes);
  builder.RegisterService(&service);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) {
    return absl::UnavailableError(absl::StrCat(
        context, "it is in use, or cannot be bound",
        options.security.key.empty() ? "" : ", or the TLS key is not the certificate's"));
  }
  server->GetHealthCheckService()->SetServingStatus(service_name, true);
  std::cout << "listening on " << address() << '\n' << std::flush;
  return std::unique_ptr<Listener>(new Listener(options, std::move(server)));
}

Listener::Listener(ListenOptions options, std::unique_ptr<grpc::Server> server)
    : options_(std::move(options)), server_(std::move(server)) {}

Listener::~Listener() {
  server_->Shutdown(std::chrono::system_clock::now() + std::chrono::seconds(1));
  RemoveSocket();
}

bool Listener::WaitForStop() {
  const sigset_t signals = StopSignals();
  // PR_SET_PDEATHSIG would fire as soon as the thread that spawned this process ends.
  constexpr timespec kPollInterval{.tv_nsec = 200'000'000};
  bool signalled = false;
  while (!signalled && (options_.owner == 0 || getppid() == options_.owner)) {
    signalled = sigtimedwait(&signals, nullptr, &kPollInterval) > 0;
  }
  server_->GetHealthCheckService()->Shutdown();
  return signalled;
}

void Listener::RemoveSocket() const {
  const std::optional<std::string> path = SocketPath(options_.address);
  if (!path || options_.owner == 0) return;
  unlink(path->c_str());
  rmdir(std::filesystem::path(*path).parent_path().c_str());
}

}  // namespace meshplan

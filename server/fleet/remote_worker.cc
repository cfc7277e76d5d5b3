#include "server/fleet/remote_worker.h"

#include <utility>

#include "absl/time/clock.h"
#include "core/base/status.h"
#include "grpcpp/create_channel.h"

namespace meshplan {
namespace {

constexpr absl::Duration kAnswerTimeout = absl::Seconds(5);

class RemoteWorker final : public Worker {
 public:
  explicit RemoteWorker(std::shared_ptr<grpc::Channel> channel) : channel_(std::move(channel)) {}

  // Another worker, with another device, may have taken its address.
  absl::Status Refresh() { return Connect(channel_, absl::Now() + kAnswerTimeout); }

  bool IsAlive() override { return Refresh().ok(); }

 private:
  void Abandon() override {}
  absl::Status ExplainLoss() override { return absl::UnavailableError("its connection broke"); }

  const std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Worker>> CallWorker(
    const std::string& address, const std::shared_ptr<grpc::ChannelCredentials>& credentials) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // With a shared pool, a new channel would wait out the backoff of the one before it.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  auto remote =
      std::make_unique<RemoteWorker>(grpc::CreateCustomChannel(address, credentials, arguments));
  const absl::Status status = remote->Refresh();
  if (status.ok()) return remote;
  return absl::UnavailableError(
      absl::StrCat("cannot reach the worker ", Quoted(address), ": ", status.message()));
}

}  // namespace meshplan

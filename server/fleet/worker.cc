#include "server/fleet/worker.h"

#include <utility>

#include "absl/time/clock.h"
#include "core/base/status.h"
#include "grpcpp/create_channel.h"
#include "server/rpc/status.h"
#include "server/worker/worker.grpc.pb.h"

namespace meshplan {
namespace {

constexpr int kPollsPerReport = 5;
constexpr absl::Duration kAnswerTimeout = absl::Seconds(5);

void Observe(worker::Worker::Stub& stub, const Dispatch& dispatch) {
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + absl::Milliseconds(200)));
  v1::Progress progress;
  if (stub.Observe(&context, {}, &progress).ok() && progress.phase() != v1::PHASE_UNSPECIFIED) {
    dispatch.report(progress);
  }
}

}  // namespace

absl::StatusOr<std::unique_ptr<Worker>> Worker::ConnectTo(
    const std::string& address, const std::shared_ptr<grpc::ChannelCredentials>& credentials) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // With a shared pool, a new channel would wait out the backoff of the one before it.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  auto remote = std::make_unique<Worker>();
  const absl::Status status = remote->Connect(
      grpc::CreateCustomChannel(address, credentials, arguments), absl::Now() + kAnswerTimeout);
  if (status.ok()) return remote;
  return absl::UnavailableError(
      absl::StrCat("cannot reach the worker ", Quoted(address), ": ", status.message()));
}

bool Worker::IsAlive() { return Connect(channel_, absl::Now() + kAnswerTimeout).ok(); }

absl::Status Worker::Connect(std::shared_ptr<grpc::Channel> channel, absl::Time deadline) {
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(deadline));
  RETURN_IF_ERROR(FromGrpc(worker::Worker::Stub(channel).Describe(&context, {}, &description_)));
  channel_ = std::move(channel);
  return absl::OkStatus();
}

absl::StatusOr<worker::Result> Worker::Run(const Dispatch& dispatch, absl::Duration overrun) {
  worker::Worker::Stub stub(channel_);
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  worker::Result result;
  grpc::Status answer;
  const auto call = stub.AsyncRun(&context, dispatch.job, &queue);
  call->Finish(&result, &answer, /*tag=*/&answer);
  const auto is_answered = [&] {
    void* tag = nullptr;
    bool ok = false;
    return queue.AsyncNext(&tag, &ok, absl::ToChronoTime(absl::Now() + kPollInterval)) ==
           grpc::CompletionQueue::GOT_EVENT;
  };
  const absl::Duration timeout = dispatch.time_limit + overrun;
  const absl::Time deadline = absl::Now() + timeout;
  for (int polls = 1; !is_answered(); ++polls) {
    if (dispatch.is_cancelled || absl::Now() >= deadline) {
      context.TryCancel();
      Abandon();
      while (!is_answered()) continue;
      if (dispatch.is_cancelled) return absl::CancelledError("the call was cancelled");
      return absl::DeadlineExceededError(
          absl::StrCat("the worker was stopped after ", absl::FormatDuration(timeout)));
    }
    if (dispatch.job.has_plan() && polls % kPollsPerReport == 0) Observe(stub, dispatch);
  }
  const absl::Status status = FromGrpc(answer);
  if (absl::IsUnavailable(status)) return ExplainLoss();
  RETURN_IF_ERROR(status);
  return result;
}

}  // namespace meshplan

#include "server/front/worker.h"

#include <utility>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "core/graph/status.h"
#include "server/rpc/status.h"
#include "server/worker/worker.grpc.pb.h"

namespace meshplan {

absl::Status Worker::Connect(std::shared_ptr<grpc::Channel> channel, absl::Time deadline) {
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(deadline));
  RETURN_IF_ERROR(FromGrpc(worker::Worker::Stub(channel).Describe(&context, {}, &description_)));
  channel_ = std::move(channel);
  return absl::OkStatus();
}

absl::StatusOr<worker::Result> Worker::Run(const worker::Job& job, absl::Duration timeout,
                                           const std::atomic<bool>& cancelled) {
  worker::Worker::Stub stub(channel_);
  grpc::ClientContext context;
  worker::Result result;
  absl::Status status;
  absl::Notification answered;
  stub.async()->Run(&context, &job, &result, [&](const grpc::Status& answer) {
    status = FromGrpc(answer);
    answered.Notify();
  });
  const absl::Time deadline = absl::Now() + timeout;
  while (!answered.WaitForNotificationWithTimeout(kPollInterval)) {
    if (!cancelled && absl::Now() < deadline) continue;
    context.TryCancel();
    Abandon();
    answered.WaitForNotification();
    if (cancelled) return absl::CancelledError("the call was cancelled");
    return absl::DeadlineExceededError(
        absl::StrCat("the worker was stopped after ", absl::FormatDuration(timeout)));
  }
  if (absl::IsUnavailable(status)) return ExplainLoss();
  RETURN_IF_ERROR(status);
  return result;
}

}  // namespace meshplan

#include "server/front/watchers.h"

#include <utility>

#include "absl/log/check.h"
#include "absl/time/clock.h"
#include "core/base/status.h"
#include "server/jobs/computation.h"
#include "server/rpc/status.h"

namespace meshplan {

Watchers::Watchers(Ledger& ledger, Records& records, const JobBoard& board,
                   absl::Duration poll_interval)
    : ledger_(ledger),
      records_(records),
      board_(board),
      poller_(poll_interval, [this] { Poll(); }) {}

absl::StatusOr<google::longrunning::Operation> Watchers::Describe(
    const Ledger::Operation& operation) const {
  ASSIGN_OR_RETURN(v1::WatchOperationResponse seen, Observe(operation));
  return std::move(*seen.mutable_operation());
}

absl::StatusOr<v1::WatchOperationResponse> Watchers::Observe(
    const Ledger::Operation& operation) const {
  v1::WatchOperationResponse seen;
  google::longrunning::Operation& described = *seen.mutable_operation();
  v1::Progress& progress = *seen.mutable_progress();
  if (operation.outcome && !(described.ParseFromString(*operation.outcome) && described.done())) {
    described.Clear();
    described.set_done(true);
    *described.mutable_error() = ToProto(absl::DataLossError("its stored outcome is corrupt"));
  }
  described.set_name(operation.name);
  progress = described.done() ? InPhase(v1::PHASE_DONE) : board_.ProgressOf(operation.job);
  if (v1::PlanResponse response; described.response().UnpackTo(&response)) {
    const v1::Plan& plan = response.plan();
    progress.set_best_step_seconds(plan.step_seconds());
    progress.set_gap(plan.gap());
    if (operation.with_detail) {
      absl::StatusOr<Record> record = records_.Get({operation.tenant, kPlan, plan.id()}, true);
      if (!absl::IsNotFound(record.status())) RETURN_IF_ERROR(record.status());
      Answer answer{.content = {plan.SerializeAsString()}, .from_store = response.from_store()};
      if (record.ok()) {
        answer.content = std::move(record->content);
      } else {
        answer.Warn("The plan is no longer stored, so this is only its summary.");
      }
      described.mutable_response()->set_value(answer.Response(/*with_detail=*/true));
    }
  }
  CHECK(described.mutable_metadata()->PackFrom(progress));
  return seen;
}

void Watchers::Close() {
  is_closed_ = true;
  Poll();
}

void Watchers::Add(std::shared_ptr<Rpc> call, Ledger::Operation operation,
                   std::optional<absl::Time> deadline) {
  Watcher watcher{std::move(call), std::move(operation), deadline};
  if (Serve(watcher)) return;
  watcher.call->OnEnd([is_gone = watcher.is_gone] { *is_gone = true; });
  const std::scoped_lock lock(mutex_);
  added_.push_back(std::move(watcher));
}

void Watchers::Poll() {
  const std::scoped_lock poll_lock(poll_mutex_);
  {
    const std::scoped_lock lock(mutex_);
    for (Watcher& watcher : std::exchange(added_, {})) watchers_.push_back(std::move(watcher));
  }
  if (watchers_.empty()) return;
  const auto open = ledger_.OpenOperations();
  const auto refresh = [&](Ledger::Operation& operation) -> absl::Status {
    RETURN_IF_ERROR(open.status());
    if (open->contains(operation.name)) return absl::OkStatus();
    ASSIGN_OR_RETURN(operation, ledger_.Get(operation.tenant, operation.name));
    return absl::OkStatus();
  };
  for (Watcher& watcher : std::exchange(watchers_, {})) {
    if (*watcher.is_gone) continue;
    if (const absl::Status status = refresh(watcher.operation); !status.ok()) {
      watcher.call->Finish(status);
    } else if (!Serve(watcher)) {
      watchers_.push_back(std::move(watcher));
    }
  }
}

bool Watchers::Serve(Watcher& watcher) const {
  absl::StatusOr<v1::WatchOperationResponse> seen = Observe(watcher.operation);
  if (seen.ok() && !seen->operation().done() && is_closed_) {
    seen = absl::UnavailableError("the server is shutting down; the operation goes on");
  }
  if (!seen.ok()) {
    watcher.call->Finish(seen.status());
    return true;
  }
  const bool is_done = seen->operation().done();
  if (watcher.deadline) {
    if (!is_done && absl::Now() < *watcher.deadline) return false;
    watcher.call->Finish(seen->operation().SerializeAsString());
    return true;
  }
  if (is_done) {
    watcher.call->Finish(seen->SerializeAsString());
    return true;
  }
  seen->clear_operation();
  if (std::string message = seen->SerializeAsString(); message != watcher.sent) {
    watcher.call->Update(watcher.sent = std::move(message));
  }
  return false;
}

}  // namespace meshplan

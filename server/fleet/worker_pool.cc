#include "server/fleet/worker_pool.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "core/base/status.h"
#include "server/fleet/losses.h"

namespace meshplan {
namespace {

absl::StatusOr<worker::Description> DescriptionOf(
    const absl::StatusOr<std::unique_ptr<Worker>>& worker) {
  RETURN_IF_ERROR(worker.status());
  return (*worker)->description();
}

const char* KindOf(const worker::Job& job) {
  if (job.surveys()) return "survey";
  return job.has_plan() ? "plan" : job.has_analyze() ? "analyze" : "measure";
}

}  // namespace

WorkerPool::WorkerPool(Source source, absl::StatusOr<std::unique_ptr<Worker>> first,
                       absl::Duration overrun, Metrics& metrics)
    : source_(std::move(source)),
      overrun_(overrun),
      metrics_(metrics),
      description_(DescriptionOf(first)),
      slots_(source_.workers) {
  slots_.front().worker = std::move(first).value_or(nullptr);
  supervisor_.emplace(absl::Seconds(1), [this] { Supervise(); });
}

absl::StatusOr<worker::Description> WorkerPool::description() const {
  const Monitor::Lock lock(mutex_);
  return description_;
}

int WorkerPool::load() const {
  const Monitor::Lock lock(mutex_);
  return load_;
}

absl::StatusOr<worker::Result> WorkerPool::Run(const Dispatch& dispatch) {
  Slot* const slot = Take(dispatch);
  const absl::Cleanup give_back = [&] {
    const Monitor::Lock lock(mutex_);
    --load_;
    if (slot != nullptr) slot->is_taken = false;
  };
  if (slot == nullptr) return absl::CancelledError("the call was cancelled");
  return RunIn(*slot, dispatch);
}

WorkerPool::Slot* WorkerPool::Take(const Dispatch& dispatch) {
  const auto is_free = [](const Slot& slot) { return !slot.is_taken; };
  const auto any_is_free = [&] { return std::ranges::any_of(slots_, is_free); };
  Monitor::Lock lock(mutex_);
  ++load_;
  while (!lock.Await(any_is_free, absl::Now() + absl::Milliseconds(50))) {
    if (dispatch.is_cancelled) return nullptr;
  }
  Slot& slot = *std::ranges::max_element(slots_, {}, [&](const Slot& each) {
    return !is_free(each) ? 0 : each.worker == nullptr ? 1 : 2;
  });
  slot.is_taken = true;
  return &slot;
}

absl::StatusOr<worker::Result> WorkerPool::RunIn(Slot& slot, const Dispatch& dispatch) {
  for (Losses losses(dispatch, metrics_);;) {
    RETURN_IF_ERROR(EnsureAlive(slot));
    if (dispatch.is_cancelled) return absl::CancelledError("the call was cancelled");
    metrics_.worker_runs.Add({{"kind", KindOf(dispatch.job)}}).Increment();
    absl::StatusOr<worker::Result> result = slot.worker->Run(dispatch, overrun_);
    const absl::Status& status = result.status();
    if (status.ok() || (!Losses::IsLoss(status) && slot.worker->IsAlive())) return result;
    slot.worker.reset();
    RETURN_IF_ERROR(losses.Note(status));
  }
}

absl::Status WorkerPool::EnsureAlive(Slot& slot) {
  if (slot.worker != nullptr && !slot.worker->IsAlive()) slot.worker.reset();
  absl::StatusOr<std::unique_ptr<Worker>> alive =
      slot.worker != nullptr ? std::move(slot.worker) : source_.open();
  slot.has_failed = !alive.ok();
  const Monitor::Lock lock(mutex_);
  description_ = DescriptionOf(alive);
  ASSIGN_OR_RETURN(slot.worker, std::move(alive));
  return absl::OkStatus();
}

void WorkerPool::Supervise() {
  for (Slot& slot : slots_) {
    {
      const Monitor::Lock lock(mutex_);
      if (slot.is_taken || (slot.has_failed && !source_.keeps_trying)) continue;
      slot.is_taken = true;
    }
    EnsureAlive(slot).IgnoreError();  // The next dispatch tries again, and reports why.
    const Monitor::Lock lock(mutex_);
    slot.is_taken = false;
  }
}

}  // namespace meshplan

#include "server/front/worker_pool.h"

#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "core/graph/status.h"
#include "google/rpc/error_details.pb.h"
#include "server/rpc/status.h"

namespace meshplan {
namespace {

constexpr absl::Duration kIdleCheckInterval = absl::Seconds(1);

absl::Status ShuttingDown() { return absl::UnavailableError("the server is shutting down"); }

}  // namespace

absl::StatusOr<std::unique_ptr<WorkerPool>> WorkerPool::Start(const PoolOptions& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<WorkerProcess> first, WorkerProcess::Start(options.worker));
  std::unique_ptr<WorkerPool> pool(new WorkerPool(options, first->build()));
  for (int i = 0; i < options.workers; ++i) {
    pool->threads_.emplace_back(&WorkerPool::Feed, pool.get(), std::exchange(first, nullptr));
  }
  return pool;
}

WorkerPool::WorkerPool(PoolOptions options, worker::Build build)
    : options_(std::move(options)), build_(std::move(build)) {}

void WorkerPool::Submit(Task& task) {
  task.bytes_ = static_cast<int64_t>(task.request().job.SpaceUsedLong());
  if (absl::Status status = Enqueue(task); !status.ok()) task.Complete(std::move(status));
}

absl::Status WorkerPool::Enqueue(Task& task) {
  const absl::MutexLock lock(mutex_);
  if (stopping_) return ShuttingDown();
  // An empty queue takes a job of any size, or that job could never run.
  if (!queue_.empty() &&
      (queue_.size() >= options_.queue_jobs || queue_bytes_ + task.bytes_ > options_.queue_bytes)) {
    google::rpc::RetryInfo retry;
    retry.mutable_retry_delay()->set_seconds(1);
    return WithDetail(absl::ResourceExhaustedError(
                          absl::StrCat("the queue is full, with ", queue_.size(), " jobs of ",
                                       queue_bytes_, " bytes; try again later")),
                      retry);
  }
  queue_.push_back(&task);
  queue_bytes_ += task.bytes_;
  return absl::OkStatus();
}

void WorkerPool::Cancel(Task& task) {
  {
    const absl::MutexLock lock(mutex_);
    if (!task.cancelled_.HasBeenNotified()) task.cancelled_.Notify();
    if (std::erase(queue_, &task) == 0) return;
    queue_bytes_ -= task.bytes_;
  }
  task.Complete(absl::CancelledError("the call was cancelled"));
}

void WorkerPool::Stop(absl::Duration grace) {
  std::deque<Task*> waiting;
  {
    const absl::MutexLock lock(mutex_);
    stopping_ = true;
    const auto idle = [this] { return queue_.empty() && running_.empty(); };
    mutex_.AwaitWithTimeout(absl::Condition(&idle), grace);
    waiting.swap(queue_);
    queue_bytes_ = 0;
    for (Task* task : running_) {
      if (!task->cancelled_.HasBeenNotified()) task->cancelled_.Notify();
    }
  }
  for (Task* task : waiting) task->Complete(ShuttingDown());
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

void WorkerPool::Feed(std::unique_ptr<WorkerProcess> worker) {
  const auto woken = [this] { return stopping_ || !queue_.empty(); };
  // A worker that cannot start is tried again for each task, which then reports why.
  Revive(worker).IgnoreError();
  while (true) {
    absl::ReleasableMutexLock lock(mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&woken), kIdleCheckInterval);
    if (queue_.empty()) {
      if (stopping_) return;
      lock.Release();
      if (worker != nullptr) Revive(worker).IgnoreError();
      continue;
    }
    Task& task = *queue_.front();
    queue_.pop_front();
    queue_bytes_ -= task.bytes_;
    running_.push_back(&task);
    lock.Release();

    absl::StatusOr<worker::Result> result = Run(task, worker);
    {
      const absl::MutexLock relock(mutex_);
      std::erase(running_, &task);
      if (stopping_ && absl::IsCancelled(result.status())) result = ShuttingDown();
    }
    task.Complete(std::move(result));
  }
}

absl::Status WorkerPool::Revive(std::unique_ptr<WorkerProcess>& worker) const {
  if (worker != nullptr && worker->IsAlive()) return absl::OkStatus();
  worker.reset();
  ASSIGN_OR_RETURN(std::unique_ptr<WorkerProcess> fresh, WorkerProcess::Start(options_.worker));
  if (fresh->build().SerializeAsString() != build_.SerializeAsString()) {
    return absl::UnavailableError("the worker's program has changed on disk; restart the server");
  }
  worker = std::move(fresh);
  return absl::OkStatus();
}

absl::StatusOr<worker::Result> WorkerPool::Run(Task& task,
                                               std::unique_ptr<WorkerProcess>& worker) const {
  const Request& request = task.request();
  for (bool is_retry = false;; is_retry = true) {
    RETURN_IF_ERROR(Revive(worker));
    if (task.cancelled_.HasBeenNotified()) return absl::CancelledError("the call was cancelled");
    absl::StatusOr<worker::Result> result =
        worker->Run(request.job, request.time_limit + options_.overrun, task.cancelled_);
    if (!absl::IsAborted(result.status())) return result;
    LOG(WARNING) << "lost a worker on graph " << request.graph_fingerprint << ": "
                 << result.status().message();
    if (is_retry) {
      return absl::InternalError(absl::StrCat("two workers in a row were lost on this request; ",
                                              "of the second, ", result.status().message()));
    }
  }
}

}  // namespace meshplan

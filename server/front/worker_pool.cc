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

absl::StatusOr<worker::Description> DescriptionOf(
    const absl::StatusOr<std::unique_ptr<Worker>>& worker) {
  RETURN_IF_ERROR(worker.status());
  return (*worker)->description();
}

}  // namespace

WorkerPool::WorkerPool(Source source, absl::StatusOr<std::unique_ptr<Worker>> first,
                       QueueOptions options)
    : source_(std::move(source)), options_(options), description_(DescriptionOf(first)) {
  std::unique_ptr<Worker> worker = std::move(first).value_or(nullptr);
  for (int i = 0; i < source_.workers; ++i) {
    threads_.emplace_back(&WorkerPool::Feed, this, std::exchange(worker, nullptr));
  }
}

absl::StatusOr<worker::Description> WorkerPool::description() const {
  const absl::MutexLock lock(mutex_);
  return description_;
}

int WorkerPool::load() const {
  const absl::MutexLock lock(mutex_);
  return static_cast<int>(queue_.size() + running_.size());
}

void WorkerPool::Submit(Task& task) {
  task.bytes_ = static_cast<int64_t>(task.job().SpaceUsedLong());
  if (absl::Status status = Enqueue(task); !status.ok()) task.Complete(std::move(status));
}

absl::Status WorkerPool::Enqueue(Task& task) {
  const absl::MutexLock lock(mutex_);
  if (stopping_) return ShuttingDown();
  // An empty queue takes a job of any size, or that job could never run.
  if (!queue_.empty() &&
      (queue_.size() >= options_.jobs || queue_bytes_ + task.bytes_ > options_.bytes)) {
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
    task.cancelled_ = true;
    if (std::erase(queue_, &task) == 0) return;
    queue_bytes_ -= task.bytes_;
  }
  task.Complete(absl::CancelledError("the call was cancelled"));
}

void WorkerPool::Close() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
}

void WorkerPool::Stop(absl::Time deadline) {
  Close();
  std::deque<Task*> waiting;
  {
    const absl::MutexLock lock(mutex_);
    const auto idle = [this] { return queue_.empty() && running_.empty(); };
    mutex_.AwaitWithDeadline(absl::Condition(&idle), deadline);
    waiting.swap(queue_);
    queue_bytes_ = 0;
    for (Task* task : running_) task->cancelled_ = true;
  }
  for (Task* task : waiting) task->Complete(ShuttingDown());
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
}

void WorkerPool::Feed(std::unique_ptr<Worker> worker) {
  const auto woken = [this] { return stopping_ || !queue_.empty(); };
  // A worker that cannot start is tried again for each task, which then reports why.
  Revive(worker).IgnoreError();
  while (true) {
    absl::ReleasableMutexLock lock(mutex_);
    mutex_.AwaitWithTimeout(absl::Condition(&woken), kIdleCheckInterval);
    if (queue_.empty()) {
      if (stopping_) return;
      lock.Release();
      if (worker != nullptr || source_.keeps_trying) Revive(worker).IgnoreError();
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

absl::Status WorkerPool::Revive(std::unique_ptr<Worker>& worker) {
  if (worker != nullptr && !worker->IsAlive()) worker.reset();
  absl::StatusOr<std::unique_ptr<Worker>> alive =
      worker != nullptr ? std::move(worker) : source_.open();
  const absl::MutexLock lock(mutex_);
  description_ = DescriptionOf(alive);
  ASSIGN_OR_RETURN(worker, std::move(alive));
  return absl::OkStatus();
}

absl::StatusOr<worker::Result> WorkerPool::Run(Task& task, std::unique_ptr<Worker>& worker) {
  const Request& request = task.request();
  for (bool is_retry = false;; is_retry = true) {
    RETURN_IF_ERROR(Revive(worker));
    if (task.cancelled_) return absl::CancelledError("the call was cancelled");
    absl::StatusOr<worker::Result> result =
        worker->Run(task.job(), request.time_limit + options_.overrun, task.cancelled_);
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

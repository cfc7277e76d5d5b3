#ifndef MESHPLAN_SERVER_FRONT_WORKER_POOL_H_
#define MESHPLAN_SERVER_FRONT_WORKER_POOL_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"
#include "server/front/request.h"
#include "server/front/worker_process.h"

namespace meshplan {

struct PoolOptions {
  WorkerOptions worker;
  int workers = 2;
  int queue_jobs = 1024;
  int64_t queue_bytes = int64_t{1} << 30;
  absl::Duration overrun = absl::Seconds(60);  // Past a job's time limit, until it is killed.
};

// A request that waits for a worker.
class Task {
 public:
  virtual ~Task() = default;

  virtual const Request& request() const = 0;

  // Called once for each submitted task, from any thread. The pool does not use the task again.
  virtual void Complete(absl::StatusOr<worker::Result> result) = 0;

 private:
  friend class WorkerPool;

  int64_t bytes_ = 0;
  absl::Notification cancelled_;
};

// A bounded queue before warm worker processes, each with a thread that feeds and replaces it.
// Thread-safe.
class WorkerPool {
 public:
  // Returns when one worker is ready.
  static absl::StatusOr<std::unique_ptr<WorkerPool>> Start(const PoolOptions& options);

  ~WorkerPool() { Stop(absl::ZeroDuration()); }

  // That of every worker.
  const worker::Build& build() const { return build_; }

  // `task` must live until it is completed: at once, if the queue is full or the pool stopped.
  void Submit(Task& task);

  // Completes a task early, unless that has happened. Its worker, if it has one, is replaced.
  void Cancel(Task& task);

  // Takes no more tasks. Those that are not done within `grace` are UNAVAILABLE.
  void Stop(absl::Duration grace);

 private:
  WorkerPool(PoolOptions options, worker::Build build);

  absl::Status Enqueue(Task& task);
  void Feed(std::unique_ptr<WorkerProcess> worker);
  absl::Status Revive(std::unique_ptr<WorkerProcess>& worker) const;
  absl::StatusOr<worker::Result> Run(Task& task, std::unique_ptr<WorkerProcess>& worker) const;

  const PoolOptions options_;
  const worker::Build build_;
  std::vector<std::thread> threads_;

  absl::Mutex mutex_;
  std::deque<Task*> queue_ ABSL_GUARDED_BY(mutex_);
  int64_t queue_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Task*> running_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_WORKER_POOL_H_

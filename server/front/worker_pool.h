#ifndef MESHPLAN_SERVER_FRONT_WORKER_POOL_H_
#define MESHPLAN_SERVER_FRONT_WORKER_POOL_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/front/request.h"
#include "server/front/worker.h"

namespace meshplan {

struct QueueOptions {
  int jobs = 1024;
  int64_t bytes = int64_t{1} << 30;
  absl::Duration overrun = absl::Seconds(60);  // Past a job's time limit, until it is abandoned.
};

// A job that waits for a worker.
class Task {
 public:
  virtual ~Task() = default;

  virtual const Request& request() const = 0;  // That which the job serves.
  virtual const worker::Job& job() const = 0;

  // Called once for each submission, from any thread. The pool does not use the task after that.
  virtual void Complete(absl::StatusOr<worker::Result> result) = 0;

 private:
  friend class WorkerPool;

  int64_t bytes_ = 0;
  std::atomic<bool> cancelled_ = false;
};

// A bounded queue before equal workers, each with a thread that feeds and replaces it. Thread-safe.
class WorkerPool {
 public:
  struct Source {
    std::function<absl::StatusOr<std::unique_ptr<Worker>>()> open;
    int workers = 1;
    // Whether `open` is tried again each second after it has failed, and not only for a task.
    bool keeps_trying = false;
  };

  // `first` is what the caller got from `source.open`.
  WorkerPool(Source source, absl::StatusOr<std::unique_ptr<Worker>> first, QueueOptions options);
  ~WorkerPool() { Stop(absl::InfinitePast()); }

  // What a worker last said of itself, or why none could be opened.
  absl::StatusOr<worker::Description> description() const;

  // The number of tasks that wait or run.
  int load() const;

  // `task` must live until it is completed: at once, if the queue is full or the pool stopped.
  void Submit(Task& task);

  // Completes a task early if it is here, and makes every pool drop it from now on. Its worker, if
  // it has one, abandons it.
  void Cancel(Task& task);

  // Takes no more tasks.
  void Close();

  // Closes the pool. Tasks that are not done by `deadline` are UNAVAILABLE.
  void Stop(absl::Time deadline);

 private:
  absl::Status Enqueue(Task& task);
  void Feed(std::unique_ptr<Worker> worker);
  absl::Status Revive(std::unique_ptr<Worker>& worker);
  absl::StatusOr<worker::Result> Run(Task& task, std::unique_ptr<Worker>& worker);

  const Source source_;
  const QueueOptions options_;
  std::vector<std::thread> threads_;

  mutable absl::Mutex mutex_;
  absl::StatusOr<worker::Description> description_ ABSL_GUARDED_BY(mutex_);
  std::deque<Task*> queue_ ABSL_GUARDED_BY(mutex_);
  int64_t queue_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Task*> running_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_WORKER_POOL_H_

// Lets spare threads work out what a sequential search will probably ask for. The search still
// takes results one by one and in its own order, so what it finds does not depend on the threads.
// With one thread, work that nobody asks for never runs.
//
// One thread calls it, and it must outlive its tasks.

#ifndef MESHPLAN_CORE_BASE_SPECULATIVE_POOL_H_
#define MESHPLAN_CORE_BASE_SPECULATIVE_POOL_H_

#include <deque>
#include <functional>
#include <optional>
#include <stop_token>
#include <thread>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"

namespace meshplan {

class SpeculativePool {
  struct Job {
    enum State { kWaiting, kRunning, kDone };

    std::function<void()> run;
    std::stop_source stop;
    State state = kWaiting;
  };

 public:
  // A result in the making. Its destructor asks the work to stop, and waits for that.
  template <typename Result>
  class Task {
   public:
    Task(SpeculativePool& pool, std::function<Result(std::stop_token)> work) : pool_(pool) {
      job_.run = [this, work = std::move(work)] { result_.emplace(work(job_.stop.get_token())); };
      pool_.Add(job_);
    }
    Task(const Task&) = delete;
    Task& operator=(const Task&) = delete;
    ~Task() { pool_.Cancel(job_); }

    const Result& Get() {
      pool_.Finish(job_);
      return *result_;
    }

   private:
    SpeculativePool& pool_;
    Job job_;
    std::optional<Result> result_;
  };

  explicit SpeculativePool(int threads);  // With the caller's.
  ~SpeculativePool();

  int threads() const { return static_cast<int>(spares_.size()) + 1; }

 private:
  void Add(Job& job);
  void Finish(Job& job);
  void Cancel(Job& job);
  void Serve();
  void Run(Job& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;  // It also guards the state of each job.
  std::deque<Job*> waiting_ ABSL_GUARDED_BY(mutex_);
  bool is_closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> spares_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_BASE_SPECULATIVE_POOL_H_

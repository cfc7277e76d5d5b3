// Threads that take tasks in order. It runs all of them before it is destroyed. Thread-safe.

#ifndef MESHPLAN_SERVER_FRONT_EXECUTOR_H_
#define MESHPLAN_SERVER_FRONT_EXECUTOR_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>
#include <vector>

namespace meshplan {

class Executor {
 public:
  explicit Executor(int threads) {
    for (int i = 0; i < threads; ++i) threads_.emplace_back(std::bind_front(&Executor::Work, this));
  }

  // The bytes that the waiting tasks hold.
  int64_t backlog() const {
    const std::scoped_lock lock(mutex_);
    return backlog_;
  }

  void Post(std::function<void()> task, int64_t bytes = 0) {
    const std::scoped_lock lock(mutex_);
    tasks_.emplace_back(std::move(task), bytes);
    backlog_ += bytes;
    posted_.notify_one();
  }

 private:
  void Work(const std::stop_token& stop) {
    while (true) {
      std::unique_lock lock(mutex_);
      if (!posted_.wait(lock, stop, [this] { return !tasks_.empty(); })) return;
      const auto [task, bytes] = std::move(tasks_.front());
      tasks_.pop_front();
      backlog_ -= bytes;
      lock.unlock();
      task();
    }
  }

  mutable std::mutex mutex_;  // Guards all but the threads.
  std::condition_variable_any posted_;
  std::deque<std::pair<std::function<void()>, int64_t>> tasks_;
  int64_t backlog_ = 0;
  std::vector<std::jthread> threads_;  // Last, so that they end before the others are destroyed.
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_EXECUTOR_H_

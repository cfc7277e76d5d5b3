// Threads that take tasks in order. It runs all of them before it is destroyed. Thread-safe.

#ifndef MESHPLAN_SERVER_FRONT_EXECUTOR_H_
#define MESHPLAN_SERVER_FRONT_EXECUTOR_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace meshplan {

class Executor {
 public:
  explicit Executor(int threads) {
    for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
  }

  ~Executor() {
    {
      const std::scoped_lock lock(mutex_);
      is_stopped_ = true;
    }
    posted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  // The bytes that the waiting tasks hold.
  int64_t backlog() const {
    const std::scoped_lock lock(mutex_);
    return backlog_;
  }

  void Post(std::function<void()> task, int64_t bytes = 0) {
    {
      const std::scoped_lock lock(mutex_);
      tasks_.emplace_back(std::move(task), bytes);
      backlog_ += bytes;
    }
    posted_.notify_one();
  }

 private:
  void Work() {
    const auto is_woken = [this] { return is_stopped_ || !tasks_.empty(); };
    while (true) {
      std::unique_lock lock(mutex_);
      posted_.wait(lock, is_woken);
      if (tasks_.empty()) return;
      const auto [task, bytes] = std::move(tasks_.front());
      tasks_.pop_front();
      backlog_ -= bytes;
      lock.unlock();
      task();
    }
  }

  mutable std::mutex mutex_;  // Guards all but the threads.
  std::condition_variable posted_;
  std::deque<std::pair<std::function<void()>, int64_t>> tasks_;
  int64_t backlog_ = 0;
  bool is_stopped_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_EXECUTOR_H_

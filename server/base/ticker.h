// Calls a function on a thread of its own, at once and then after each pause, until it is
// destroyed.

#ifndef MESHPLAN_SERVER_BASE_TICKER_H_
#define MESHPLAN_SERVER_BASE_TICKER_H_

#include <condition_variable>
#include <functional>
#include <mutex>
#include <stop_token>
#include <thread>
#include <utility>

#include "absl/time/time.h"

namespace meshplan {

class Ticker {
 public:
  Ticker(absl::Duration pause, std::function<void()> tick)
      : thread_([this, pause, tick = std::move(tick)](const std::stop_token& stop) {
          do {
            tick();
            std::unique_lock lock(mutex_);
            woken_.wait_for(lock, stop, absl::ToChronoNanoseconds(pause),
                            [this] { return std::exchange(is_woken_, false); });
          } while (!stop.stop_requested());
        }) {}

  // Ends the current or the next pause. From any thread.
  void Wake() {
    const std::scoped_lock lock(mutex_);
    is_woken_ = true;
    woken_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable_any woken_;
  bool is_woken_ = false;
  std::jthread thread_;  // Last, so that it ends before the others are destroyed.
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_BASE_TICKER_H_

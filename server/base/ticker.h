// Calls a function on a thread of its own, at once and then after each pause, until it is
// destroyed.

#ifndef MESHPLAN_SERVER_BASE_TICKER_H_
#define MESHPLAN_SERVER_BASE_TICKER_H_

#include <functional>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "server/base/monitor.h"

namespace meshplan {

class Ticker {
 public:
  Ticker(absl::Duration pause, std::function<void()> tick)
      : thread_([this, pause, tick = std::move(tick)] {
          do {
            tick();
          } while (Pause(pause));
        }) {}

  ~Ticker() {
    {
      const Monitor::Lock lock(mutex_);
      is_stopped_ = is_woken_ = true;
    }
    thread_.join();
  }

  // Ends the current or the next pause. From any thread.
  void Wake() {
    const Monitor::Lock lock(mutex_);
    is_woken_ = true;
  }

 private:
  bool Pause(absl::Duration pause) {
    Monitor::Lock lock(mutex_);
    lock.Await([this] { return is_woken_; }, absl::Now() + pause);
    is_woken_ = false;
    return !is_stopped_;
  }

  Monitor mutex_;
  bool is_woken_ = false;
  bool is_stopped_ = false;
  std::thread thread_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_BASE_TICKER_H_

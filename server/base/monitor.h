// A mutex whose holder can wait for a condition on what it guards. Abseil's would do, but
// ThreadSanitizer cannot see into it as it is packaged. So the front end uses the standard's.

#ifndef MESHPLAN_SERVER_BASE_MONITOR_H_
#define MESHPLAN_SERVER_BASE_MONITOR_H_

#include <condition_variable>
#include <mutex>

#include "absl/time/time.h"

namespace meshplan {

class Monitor {
 public:
  class Lock {
   public:
    explicit Lock(Monitor& monitor) : monitor_(monitor), lock_(monitor.mutex_) {}
    ~Lock() { monitor_.changed_.notify_all(); }

    // Lets go of the mutex until `condition` holds or `deadline` passes. Returns whether it holds.
    template <typename Condition>
    bool Await(Condition condition, absl::Time deadline = absl::InfiniteFuture()) {
      if (condition()) return true;
      monitor_.changed_.notify_all();
      return monitor_.changed_.wait_until(lock_, absl::ToChronoTime(deadline), condition);
    }

   private:
    Monitor& monitor_;
    std::unique_lock<std::mutex> lock_;
  };

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_BASE_MONITOR_H_

// The time limit of a search. A search checks it between pieces of work, and the deadline remembers
// whether it was ever found passed, so that a plan can say that it was cut short. Each thread takes
// its own copy.

#ifndef MESHPLAN_CORE_BASE_DEADLINE_H_
#define MESHPLAN_CORE_BASE_DEADLINE_H_

#include <stop_token>
#include <utility>

#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace meshplan {

class Deadline {
 public:
  explicit Deadline(absl::Duration limit)
      : half_(absl::Now() + limit / 2), end_(half_ + limit / 2) {}

  // One that also ends when a stop is asked for, and leaves this one as it is.
  Deadline Or(std::stop_token stop) const {
    Deadline copy = *this;
    copy.stop_ = std::move(stop);
    return copy;
  }

  bool Check() { return passed_ = passed_ || stop_.stop_requested() || absl::Now() >= end_; }
  bool IsHalfGone() const { return absl::Now() >= half_; }
  // Whether optional work should end, to leave the last quarter for making a plan fit its device.
  bool CheckOptional() { return hurried_ = Check() || absl::Now() >= half_ + (end_ - half_) / 2; }
  bool passed() const { return passed_; }
  bool has_cut_short() const { return passed_ || hurried_; }

 private:
  absl::Time half_, end_;
  std::stop_token stop_;
  bool passed_ = false, hurried_ = false;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_BASE_DEADLINE_H_

#ifndef MESHPLAN_CORE_PLANNER_AIM_H_
#define MESHPLAN_CORE_PLANNER_AIM_H_

#include <cstdint>
#include <optional>
#include <stop_token>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace meshplan {

// A difference in time or memory below this share is worth no more search.
inline constexpr double kSignificant = 1e-3;

// The end of the search's time. It remembers whether any work was left out for it.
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
  bool passed() const { return passed_; }

 private:
  absl::Time half_, end_;
  std::stop_token stop_;
  bool passed_ = false;
};

// What a search proposed when it was allowed some bytes, and what the replay of that showed.
struct Shot {
  double estimate = 0;
  int64_t peak = 0;
  bool is_smallest = false;  // It found nothing, and proposed its smallest instead.
};

// A search's estimate of a peak is off by an amount that is much the same for similar proposals.
// So this calls `shoot` a few times, and moves what it allows by the last replay's distance from
// the budget, down or up. It stops when `shoot` has no proposal.
absl::Status Aim(int64_t budget, double allowed, Deadline& deadline,
                 absl::FunctionRef<absl::StatusOr<std::optional<Shot>>(double allowed)> shoot);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_AIM_H_

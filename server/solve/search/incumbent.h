// What the threads that search one model know together: the best assignment that fits, and the
// best lower bound. Thread-safe.

#ifndef MESHPLAN_SERVER_SOLVE_SEARCH_INCUMBENT_H_
#define MESHPLAN_SERVER_SOLVE_SEARCH_INCUMBENT_H_

#include <atomic>
#include <optional>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/solve/search/candidate.h"

namespace meshplan::strategies {

class Incumbent {
 public:
  // The search ends at `deadline`, or at `trial_end` if nothing is below the ceiling by then.
  Incumbent(absl::Time trial_end, absl::Time deadline)
      : trial_end_(trial_end), deadline_(deadline) {}

  void Offer(const Candidate& candidate);
  void RaiseBound(double bound);

  std::optional<Assignment> values() const;
  double cost() const { return cost_; }
  double bound() const { return bound_; }  // A whole number.

  // Whether `bound` rules out anything that is better, and below the ceiling.
  bool Prunes(double bound) const;

  // Zero once the search is over, also by proof.
  absl::Duration TimeLeft() const;

 private:
  const absl::Time trial_end_, deadline_;
  mutable absl::Mutex mutex_;
  std::optional<Assignment> values_ ABSL_GUARDED_BY(mutex_);
  std::atomic<double> cost_ = kInfinity, bound_ = 0;  // Written under the mutex.
};

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_SEARCH_INCUMBENT_H_

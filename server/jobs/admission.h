// The limits on the queue and on each caller's rate of new jobs.

#ifndef MESHPLAN_SERVER_JOBS_ADMISSION_H_
#define MESHPLAN_SERVER_JOBS_ADMISSION_H_

#include <cstdint>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/time/time.h"

namespace meshplan {

// Who makes a call.
struct Caller {
  std::string tenant;
  // Stands for its token or certificate. Empty on a server that authenticates nobody, where only
  // the limits of the whole queue hold.
  std::string credential;
};

struct QueueLimits {
  int jobs = 1024;
  int64_t bytes = int64_t{1} << 30;
  int jobs_per_tenant = 256;
  double jobs_per_second = 20;  // Of each credential,
  int burst = 200;              // which may save up this many.
};

// Decides whether a new job may enter the queue. Not thread-safe.
class Admission {
 public:
  // What waits now.
  struct Load {
    int64_t jobs, bytes, jobs_of_tenant;
  };

  explicit Admission(const QueueLimits& limits) : limits_(limits) {}

  // Else RESOURCE_EXHAUSTED with `RetryInfo`. Only a job that is admitted counts towards the rate.
  absl::Status Admit(const Caller& caller, int64_t bytes, const Load& load, absl::Time now);

 private:
  const QueueLimits limits_;
  // By credential: when it will have saved up a whole burst again.
  absl::flat_hash_map<std::string, absl::Time> refilled_at_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_JOBS_ADMISSION_H_

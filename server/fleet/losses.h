// Decides whether a job runs again after it has lost a worker.

#ifndef MESHPLAN_SERVER_FLEET_LOSSES_H_
#define MESHPLAN_SERVER_FLEET_LOSSES_H_

#include "absl/status/status.h"
#include "server/base/metrics.h"
#include "server/fleet/worker.h"

namespace meshplan {

// Those of one job.
class Losses {
 public:
  Losses(const Dispatch& dispatch, Metrics& metrics) : dispatch_(dispatch), metrics_(metrics) {}

  // Whether the worker crashed or was killed, by an error of `Worker::Run`.
  static bool IsLoss(const absl::Status& error) {
    return absl::IsAborted(error) || absl::IsUnavailable(error);
  }

  // Counts and logs the end of a worker. Returns OK when the job may run again, or else its error.
  absl::Status Note(const absl::Status& error);

 private:
  const Dispatch& dispatch_;
  Metrics& metrics_;
  int crashes_ = 0, kills_ = 0;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FLEET_LOSSES_H_

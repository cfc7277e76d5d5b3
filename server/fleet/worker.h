// The front end's side of a worker, wherever it runs. LibTorch runs only in workers, so a graph
// that crashes it takes down one job.

#ifndef MESHPLAN_SERVER_FLEET_WORKER_H_
#define MESHPLAN_SERVER_FLEET_WORKER_H_

#include <atomic>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/worker/worker.pb.h"

namespace grpc {
class Channel;
}

namespace meshplan {

// A job on its way through a worker.
struct Dispatch {
  const worker::Job& job;
  absl::Duration time_limit;
  const std::atomic<bool>& is_cancelled;
  absl::FunctionRef<void(const v1::Progress&)> report;
};

// The connection to one meshplan-worker. Not thread-safe.
class Worker {
 public:
  virtual ~Worker() = default;

  const worker::Description& description() const { return description_; }

  virtual bool IsAlive() = 0;

  // Returns the worker's answer, or one of these:
  //   ABORTED             it crashed, and the message says how
  //   UNAVAILABLE         it was killed or cut off, and the message says how
  //   RESOURCE_EXHAUSTED  it reached its memory limit
  //   DEADLINE_EXCEEDED   it took `overrun` more than the time limit
  //   CANCELLED           the dispatch was cancelled
  absl::StatusOr<worker::Result> Run(const Dispatch& dispatch, absl::Duration overrun);

 protected:
  static constexpr absl::Duration kPollInterval = absl::Milliseconds(20);

  // Asks for the description, and uses this channel from now on.
  absl::Status Connect(std::shared_ptr<grpc::Channel> channel, absl::Time deadline);

  // Nobody waits for the running job any more.
  virtual void Abandon() = 0;

  // For a worker whose connection broke during a job.
  virtual absl::Status ExplainLoss() = 0;

 private:
  std::shared_ptr<grpc::Channel> channel_;
  worker::Description description_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FLEET_WORKER_H_

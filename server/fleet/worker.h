// The front end's side of a worker, wherever it runs. LibTorch runs only in workers, so a graph
// that crashes it takes down one job.

#ifndef MESHPLAN_SERVER_FLEET_WORKER_H_
#define MESHPLAN_SERVER_FLEET_WORKER_H_

#include <atomic>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/worker/worker.pb.h"

namespace grpc {
class Channel;
class ChannelCredentials;
}  // namespace grpc

namespace meshplan {

// A job on its way through a worker.
struct Dispatch {
  const worker::Job& job;
  absl::Duration time_limit;
  const std::atomic<bool>& is_cancelled;
  absl::FunctionRef<void(const v1::Progress&)> report;
};

// The connection to one meshplan-worker. By itself it stands for a remote one, which the operator
// runs. worker_process.h extends it with a process that the front end owns. Not thread-safe.
class Worker {
 public:
  static absl::StatusOr<std::unique_ptr<Worker>> ConnectTo(
      const std::string& address, const std::shared_ptr<grpc::ChannelCredentials>& credentials);

  virtual ~Worker() = default;

  const worker::Description& description() const { return description_; }

  // It asks for the description again, since another worker may have taken the address.
  virtual bool IsAlive();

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

  // Nobody waits for the running job any more. A remote worker still runs it to its end.
  virtual void Abandon() {}

  // For a worker whose connection broke during a job.
  virtual absl::Status ExplainLoss() { return absl::UnavailableError("its connection broke"); }

 private:
  std::shared_ptr<grpc::Channel> channel_;
  worker::Description description_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FLEET_WORKER_H_

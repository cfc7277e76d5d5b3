// Equal workers, which it replaces when they die. Thread-safe.

#ifndef MESHPLAN_SERVER_FLEET_WORKER_POOL_H_
#define MESHPLAN_SERVER_FLEET_WORKER_POOL_H_

#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/base/metrics.h"
#include "server/base/monitor.h"
#include "server/base/ticker.h"
#include "server/fleet/worker.h"

namespace meshplan {

class WorkerPool {
 public:
  struct Source {
    std::function<absl::StatusOr<std::unique_ptr<Worker>>()> open;
    int workers = 1;
    // Whether `open` is tried again each second after it has failed, and not only for a dispatch.
    bool keeps_trying = false;
  };

  // `first` is what the caller got from `source.open`.
  WorkerPool(Source source, absl::StatusOr<std::unique_ptr<Worker>> first, absl::Duration overrun,
             Metrics& metrics);

  // What a worker last said of itself, or why none could be opened.
  absl::StatusOr<worker::Description> description() const;

  // The number of jobs that wait or run.
  int load() const;

  // Waits for a free worker, and takes another if that one is lost. The errors are those of
  // `Worker::Run`, but ABORTED is for two crashes, and UNAVAILABLE for a worker that cannot start.
  absl::StatusOr<worker::Result> Run(const Dispatch& dispatch);

 private:
  struct Slot {
    std::unique_ptr<Worker> worker;
    bool is_taken = false;
    bool has_failed = false;  // The last attempt to open its worker failed.
  };

  Slot* Take(const Dispatch& dispatch);
  absl::StatusOr<worker::Result> RunIn(Slot& slot, const Dispatch& dispatch);
  absl::Status EnsureAlive(Slot& slot);
  void Supervise();

  const Source source_;
  const absl::Duration overrun_;
  Metrics& metrics_;

  mutable Monitor mutex_;
  absl::StatusOr<worker::Description> description_;
  std::deque<Slot> slots_;  // `mutex_` guards `is_taken`. Whoever set that owns the rest.
  int load_ = 0;

  std::optional<Ticker> supervisor_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FLEET_WORKER_POOL_H_

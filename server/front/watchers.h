// Shows operations to callers, at once or as they change. Thread-safe.

#ifndef MESHPLAN_SERVER_FRONT_WATCHERS_H_
#define MESHPLAN_SERVER_FRONT_WATCHERS_H_

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "google/longrunning/operations.pb.h"
#include "server/base/ticker.h"
#include "server/front/rpc.h"
#include "server/jobs/board.h"
#include "server/store/ledger.h"

namespace meshplan {

class Watchers {
 public:
  Watchers(Ledger& ledger, Records& records, const JobBoard& board, absl::Duration poll_interval);

  absl::StatusOr<google::longrunning::Operation> Describe(const Ledger::Operation& operation) const;

  // With a deadline, it answers with the operation when that is done or the deadline has passed.
  // Without one, it streams `WatchOperationResponse`s.
  void Add(std::shared_ptr<Rpc> call, Ledger::Operation operation,
           std::optional<absl::Time> deadline);

  // Looks now whether operations have ended.
  void Wake() { poller_.Wake(); }

  // Answers those that are done. The others, and all that come later, are UNAVAILABLE.
  void Close();

 private:
  struct Watcher {
    std::shared_ptr<Rpc> call;
    Ledger::Operation operation;
    std::optional<absl::Time> deadline;  // Only if it waits.
    std::string sent;                    // The last message of a stream.
    std::shared_ptr<std::atomic<bool>> is_gone = std::make_shared<std::atomic<bool>>();
  };

  // Its progress, and the operation even if that is not done.
  absl::StatusOr<v1::WatchOperationResponse> Observe(const Ledger::Operation& operation) const;
  void Poll();
  // Sends the caller what is new, and returns whether its call has ended.
  bool Serve(Watcher& watcher) const;

  Ledger& ledger_;
  Records& records_;
  const JobBoard& board_;

  std::mutex poll_mutex_;
  std::vector<Watcher> watchers_;
  std::mutex mutex_;
  std::vector<Watcher> added_;
  std::atomic<bool> is_closed_ = false;

  Ticker poller_;  // Last, since it uses the others from the start.
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_WATCHERS_H_

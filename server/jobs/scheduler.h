// Runs the board's jobs under leases, and keeps board and ledger in step. Thread-safe.

#ifndef MESHPLAN_SERVER_JOBS_SCHEDULER_H_
#define MESHPLAN_SERVER_JOBS_SCHEDULER_H_

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "server/base/ticker.h"
#include "server/fleet/fleet.h"
#include "server/jobs/board.h"
#include "server/requests/results.h"
#include "server/store/ledger.h"

namespace meshplan {

class Scheduler {
 public:
  // It is how late a replica may learn what another has done.
  static constexpr absl::Duration kPollInterval = absl::Milliseconds(200);

  // `on_finish` is called whenever operations may have ended here. It must not block.
  Scheduler(JobBoard& board, Ledger& ledger, Fleet& fleet, Results& results,
            std::function<void()> on_finish);
  // Operations that it has not finished stay in the ledger, for any replica.
  ~Scheduler();

  // Admits the request's job, and stores an operation for it.
  absl::Status Open(const Ledger::Operation& operation, const Request& request,
                    const Caller& caller);

  // Brings the board up to date, as it does by itself after each `kPollInterval`.
  void Sync();

  // Whether the last `Sync` reached the database, and was less than 10 s ago.
  bool ReachesDatabase() const { return absl::ToUnixSeconds(absl::Now()) < reached_at_ + 10; }

 private:
  using Job = JobBoard::Job;

  struct HeldLease {
    std::string job;
    std::string progress;  // As the ledger has it.
    absl::Time renewed;
  };

  void Run(Job& job, std::shared_ptr<const Request> known);
  absl::StatusOr<Answer> Solve(Job& job, const Request& request, bool with_detail);
  absl::Status Finish(Job& job, const JobBoard::SharedAnswer& answer);
  absl::Status RetryWhileUnavailable(Job& job, absl::FunctionRef<absl::Status()> write);
  void RenewLeases();

  JobBoard& board_;
  Ledger& ledger_;
  Fleet& fleet_;
  Results& results_;
  const std::function<void()> on_finish_;
  std::atomic<int64_t> reached_at_ = 0;  // In seconds since 1970.

  // Held from a read or a write of the ledger until the board has it, so that an older state of
  // the ledger never replaces a newer one there.
  std::mutex ledger_mutex_;
  std::mutex leases_mutex_;
  std::map<std::string, HeldLease> leases_;  // By holder.

  std::optional<Ticker> syncer_, renewer_;
  std::vector<std::jthread> runners_;  // They end when the board is drained.
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_JOBS_SCHEDULER_H_

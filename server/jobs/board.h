// The jobs that one replica knows of: those that its own callers wait for, and all that have
// operations in the ledger. A job stays for as long as it has either. Thread-safe.
//
//     queued --Take--> running --End--> gone
//      ^  |               |
//      |  v               |
//     elsewhere <--Yield--+        while another replica has its lease

#ifndef MESHPLAN_SERVER_JOBS_BOARD_H_
#define MESHPLAN_SERVER_JOBS_BOARD_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "server/base/metrics.h"
#include "server/base/monitor.h"
#include "server/jobs/admission.h"
#include "server/jobs/fair_queue.h"
#include "server/requests/answer.h"
#include "server/requests/request.h"
#include "server/store/ledger.h"

namespace meshplan {

class JobBoard {
 public:
  using SharedAnswer = std::shared_ptr<const absl::StatusOr<Answer>>;
  // Called at most once, from any thread, with the board locked.
  using Callback = std::function<void(SharedAnswer)>;

  static SharedAnswer Share(absl::StatusOr<Answer> answer);

  class Job {
   public:
    Job(std::string key, std::string tenant, int64_t bytes)
        : key(std::move(key)), tenant(std::move(tenant)), bytes(bytes) {}

    const std::string key, tenant;
    const int64_t bytes;
    std::atomic<bool> is_cancelled = false;  // Once it has left the board.

   private:
    friend class JobBoard;
    enum class State { kQueued, kRunning, kElsewhere };

    State state_ = State::kQueued;
    absl::Time queued_at_ = absl::Now();
    std::shared_ptr<const Request> request_;  // Null if only the ledger has it.
    std::map<int64_t, Callback> callers_;
    bool has_operations_ = false;
    v1::Progress progress_;
  };

  // A job, with its request if the board has it.
  struct Work {
    std::shared_ptr<Job> job;
    std::shared_ptr<const Request> request;
  };

  // `workers` jobs simulate at a time.
  JobBoard(const QueueLimits& limits, int workers, Metrics& metrics)
      : workers_(workers), metrics_(metrics), admission_(limits) {}

  // Adds a caller to the request's job, which is admitted if it is new. Returns how to leave it.
  absl::StatusOr<std::function<void()>> Join(Request request, const Caller& caller,
                                             Callback callback);
  // For an operation, call `Admit` before it is in the ledger, and `AddOperation` after that.
  absl::Status Admit(const Request& request, const Caller& caller);
  void AddOperation(const Ledger::Job& entry);

  // Takes over what the ledger says. Returns the jobs with callers whose lease has ended elsewhere,
  // perhaps with a stored result. They are queued again.
  std::vector<Work> Mirror(const std::vector<Ledger::Job>& ledger);

  // Waits for a job's turn and a free worker. The job is null once the board is cleared.
  Work Take();
  void Report(Job& job, const v1::Progress& progress);
  void Yield(Job& job);  // Leaves a running job to the replica that has its lease.
  // Both answer the job's callers. After `Dismiss` the job stays if operations want it. After `End`
  // it is gone, unless `Mirror` brings it back.
  void Dismiss(Job& job, const SharedAnswer& answer);
  void End(Job& job, const SharedAnswer& answer);
  // Fails the callers of all jobs that do not run here.
  void DismissWaiting(const absl::Status& status);

  v1::Progress ProgressOf(std::string_view key) const;

  // Admits no more, and begins no job that only operations want. What is left at the deadline ends
  // as UNAVAILABLE.
  void Drain(absl::Time deadline);

 private:
  using State = Job::State;

  absl::Status AdmitLocked(const std::string& key, const Request& request, const Caller& caller);
  std::shared_ptr<Job> Add(const std::string& key, const std::string& tenant, int64_t bytes);
  void SetState(Job& job, State state);
  static void AnswerCallers(Job& job, const SharedAnswer& answer);
  void DismissLocked(Job& job, const SharedAnswer& answer);
  bool IsWanted(const Job& job) const;
  void Remove(Job& job);  // Only one without callers.

  const int workers_;
  Metrics& metrics_;

  mutable Monitor mutex_;  // Guards all below, and the jobs' private members.
  Admission admission_;
  absl::flat_hash_map<std::string, std::shared_ptr<Job>> jobs_;
  FairQueue<Job*> queue_;
  int64_t queued_bytes_ = 0;
  std::vector<Job*> running_;
  int64_t last_caller_ = 0;
  bool is_draining_ = false, is_cleared_ = false;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_JOBS_BOARD_H_

#include "server/jobs/scheduler.h"

#include <memory>
#include <utility>

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "core/base/status.h"
#include "server/base/log.h"
#include "server/base/random_name.h"
#include "server/jobs/choice.h"
#include "server/jobs/computation.h"

namespace meshplan {
namespace {

absl::StatusOr<std::shared_ptr<const Request>> StoredRequest(Ledger& ledger,
                                                             const JobBoard::Job& job) {
  ASSIGN_OR_RETURN(const std::string bytes, ledger.RequestOf(job.key));
  ASSIGN_OR_RETURN(Request request, Deserialized(bytes, job.tenant));
  return std::make_shared<const Request>(std::move(request));
}

}  // namespace

Scheduler::Scheduler(JobBoard& board, Ledger& ledger, Fleet& fleet, Results& results,
                     std::function<void()> on_finish)
    : board_(board),
      ledger_(ledger),
      fleet_(fleet),
      results_(results),
      on_finish_(std::move(on_finish)) {
  Sync();
  syncer_.emplace(kPollInterval, [this] { Sync(); });
  renewer_.emplace(kPollInterval, [this] { RenewLeases(); });
  for (int i = 0; i < fleet.size(); ++i) {
    runners_.emplace_back([this] {
      while (true) {
        JobBoard::Work work = board_.Take();
        if (work.job == nullptr) return;
        Run(*work.job, std::move(work.request));
      }
    });
  }
}

Scheduler::~Scheduler() { board_.Drain(absl::InfinitePast()); }

absl::Status Scheduler::Open(const Ledger::Operation& operation, const Request& request,
                             const Caller& caller) {
  const std::string serialized = request.Serialized();
  const std::scoped_lock lock(ledger_mutex_);
  RETURN_IF_ERROR(board_.Admit(request, caller));
  RETURN_IF_ERROR(ledger_.Open(operation, request.labels, serialized));
  board_.AddOperation({operation.job, operation.tenant, std::ssize(serialized)});
  return absl::OkStatus();
}

void Scheduler::Sync() {
  std::unique_lock lock(ledger_mutex_);
  const absl::StatusOr<std::vector<Ledger::Job>> jobs = ledger_.Jobs();
  const bool is_unavailable = absl::IsUnavailable(jobs.status());
  reached_at_ = is_unavailable ? 0 : absl::ToUnixSeconds(absl::Now());
  if (!jobs.ok()) {
    LOG_EVERY_N_SEC(WARNING, 10) << "cannot read the jobs: " << jobs.status().message();
    if (is_unavailable) board_.DismissWaiting(jobs.status());
    return;
  }
  const std::vector<JobBoard::Work> freed = board_.Mirror(*jobs);
  lock.unlock();
  // Their callers need not wait for a worker to read what another replica has stored.
  for (const auto& [job, request] : freed) {
    auto found = results_.Find(*request, /*with_detail=*/true);
    if (found.ok() && found->has_value()) board_.Dismiss(*job, JobBoard::Share(**std::move(found)));
  }
}

void Scheduler::Run(Job& job, std::shared_ptr<const Request> known) {
  const auto request = known != nullptr ? std::move(known) : StoredRequest(ledger_, job);
  if (absl::IsNotFound(request.status())) return board_.Yield(job);  // It has just ended elsewhere.
  const absl::Time start = absl::Now();
  const std::string holder = RandomName();
  const absl::StatusOr<bool> is_leased = ledger_.Lease(job.key, job.tenant, holder);
  if (absl::IsUnavailable(is_leased.status())) {
    return board_.End(job, JobBoard::Share(is_leased.status()));
  }
  // If the store is too full for a lease, the job runs anyway. At worst two replicas do the work.
  if (!is_leased.value_or(true)) return board_.Yield(job);
  {
    const std::scoped_lock lock(leases_mutex_);
    leases_[holder] = {job.key, "", start};
  }

  const auto answer = JobBoard::Share(request.ok() ? Solve(job, **request, /*with_detail=*/true)
                                                   : request.status());
  const absl::Status& status = answer->status();
  // After UNAVAILABLE the job's operations stay open, so that it runs again.
  const bool will_repeat = absl::IsUnavailable(status);
  if (job.is_cancelled || will_repeat || !Finish(job, answer).ok()) {
    ledger_.Release(job.key, holder).IgnoreError();
    board_.End(job, answer);
  }

  Log(will_repeat ? absl::LogSeverity::kWarning : absl::LogSeverity::kInfo, "job",
      {{"job", job.key},
       {"tenant", job.tenant},
       {"code", absl::StatusCodeToString(status.code())},
       {"seconds", absl::ToDoubleSeconds(absl::Now() - start)},
       {"error", status.message()}});
  const std::scoped_lock lock(leases_mutex_);
  leases_.erase(holder);
}

absl::StatusOr<Answer> Scheduler::Solve(Job& job, const Request& request, bool with_detail) {
  if (request.choice) {
    return Choose(request, results_,
                  [&](const Request& part) { return Solve(job, part, /*with_detail=*/false); });
  }
  ASSIGN_OR_RETURN(std::optional<Answer> stored, results_.Find(request, with_detail));
  if (stored) return *std::move(stored);
  const auto report = [&](const v1::Progress& progress) { board_.Report(job, progress); };
  ASSIGN_OR_RETURN(Computed computed, Compute(request, fleet_, results_, job.is_cancelled, report));
  report(InPhase(v1::PHASE_STORING));
  Answer answer = results_.AnswerOf(request, std::move(computed));
  RETURN_IF_ERROR(RetryWhileUnavailable(job, [&] { return results_.Keep(request, answer); }));
  return answer;
}

// Ends the job's operations in the ledger and then, if that has worked, the job.
absl::Status Scheduler::Finish(Job& job, const JobBoard::SharedAnswer& answer) {
  board_.Report(job, InPhase(v1::PHASE_STORING));
  const std::string outcome = OutcomeOf(*answer), plan = answer->ok() ? (*answer)->key : "";
  return RetryWhileUnavailable(job, [&]() -> absl::Status {
    const std::scoped_lock lock(ledger_mutex_);
    RETURN_IF_ERROR(ledger_.Finish(job.key, outcome, plan));
    board_.End(job, answer);
    on_finish_();
    return absl::OkStatus();
  });
}

// While the database is unavailable, work that is done waits for it, and its callers are told to
// retry.
absl::Status Scheduler::RetryWhileUnavailable(Job& job, absl::FunctionRef<absl::Status()> write) {
  while (true) {
    absl::Status status = write();
    if (!absl::IsUnavailable(status) || job.is_cancelled) return status;
    board_.Dismiss(job, JobBoard::Share(status));
    absl::SleepFor(kPollInterval);
  }
}

void Scheduler::RenewLeases() {
  const std::scoped_lock lock(leases_mutex_);
  for (auto& [holder, lease] : leases_) {
    const absl::Time now = absl::Now();
    const std::string progress = board_.ProgressOf(lease.job).SerializeAsString();
    if (progress == lease.progress && now < lease.renewed + ledger_.lease() / 3) continue;
    if (ledger_.Renew(lease.job, holder, progress).ok()) lease = {lease.job, progress, now};
  }
}

}  // namespace meshplan

#include "server/jobs/board.h"

#include <algorithm>
#include <utility>

#include "core/base/status.h"
#include "server/jobs/computation.h"

namespace meshplan {
namespace {

absl::Status ShuttingDown() { return absl::UnavailableError("the server is shutting down"); }

int64_t BytesOf(const Request& request) {
  return static_cast<int64_t>(request.graph.bytes.size() + request.options.ByteSizeLong());
}

}  // namespace

JobBoard::SharedAnswer JobBoard::Share(absl::StatusOr<Answer> answer) {
  return std::make_shared<const absl::StatusOr<Answer>>(std::move(answer));
}

absl::StatusOr<std::function<void()>> JobBoard::Join(Request request, const Caller& caller,
                                                     Callback callback) {
  const std::string key = request.JobKey();
  const Monitor::Lock lock(mutex_);
  RETURN_IF_ERROR(AdmitLocked(key, request, caller));
  const std::shared_ptr<Job> job = Add(key, request.tenant, BytesOf(request));
  if (job->request_ == nullptr) job->request_ = std::make_shared<Request>(std::move(request));
  job->callers_[++last_caller_] = std::move(callback);
  return [this, weak = std::weak_ptr(job), number = last_caller_] {
    const std::shared_ptr<Job> joined = weak.lock();
    if (joined == nullptr) return;
    const Monitor::Lock relock(mutex_);
    joined->callers_.erase(number);
    if (!IsWanted(*joined)) Remove(*joined);
  };
}

absl::Status JobBoard::Admit(const Request& request, const Caller& caller) {
  const Monitor::Lock lock(mutex_);
  return AdmitLocked(request.JobKey(), request, caller);
}

void JobBoard::AddOperation(const Ledger::Job& entry) {
  const Monitor::Lock lock(mutex_);
  if (!is_draining_) Add(entry.key, entry.tenant, entry.bytes)->has_operations_ = true;
}

std::vector<JobBoard::Work> JobBoard::Mirror(const std::vector<Ledger::Job>& ledger) {
  const Monitor::Lock lock(mutex_);
  absl::flat_hash_map<std::string_view, const Ledger::Job*> entries;
  for (const Ledger::Job& entry : ledger) {
    entries[entry.key] = &entry;
    if (entry.has_operations && !is_draining_) Add(entry.key, entry.tenant, entry.bytes);
  }
  std::vector<Work> freed;
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    const std::shared_ptr<Job> job = (next++)->second;
    // `entries[...]` would keep a view of the key of a job that may be destroyed below.
    const auto found = entries.find(job->key);
    const Ledger::Job* const entry = found == entries.end() ? nullptr : found->second;
    job->has_operations_ = entry != nullptr && entry->has_operations;
    if (!IsWanted(*job)) {
      Remove(*job);
    } else if (job->state_ != State::kRunning && entry != nullptr && entry->is_leased) {
      SetState(*job, State::kElsewhere);
      if (entry->progress.empty() || !job->progress_.ParseFromString(entry->progress)) {
        job->progress_ = InPhase(v1::PHASE_TRACING);
      }
    } else if (job->state_ == State::kElsewhere) {
      SetState(*job, State::kQueued);
      if (!job->callers_.empty()) freed.push_back({job, job->request_});
    }
  }
  const int64_t queued = queue_.size(), running = std::ssize(running_);
  for (const auto& [state, count] : {std::pair{"queued", queued},
                                     {"running", running},
                                     {"elsewhere", std::ssize(jobs_) - queued - running}}) {
    metrics_.jobs.Add({{"state", state}}).Set(static_cast<double>(count));
  }
  return freed;
}

JobBoard::Work JobBoard::Take() {
  const auto simulates = [](const Job* job) {
    return job->progress_.phase() != v1::PHASE_MEASURING;
  };
  const auto can_go_on = [&] {
    return is_cleared_ ||
           (queue_.size() > 0 && std::ranges::count_if(running_, simulates) < workers_);
  };
  Monitor::Lock lock(mutex_);
  lock.Await(can_go_on);
  if (is_cleared_) return {};
  Job& job = *queue_.Pop();
  queued_bytes_ -= job.bytes;
  job.state_ = State::kRunning;
  job.progress_ = InPhase(v1::PHASE_TRACING);
  running_.push_back(&job);
  metrics_.queue_seconds.Observe(absl::ToDoubleSeconds(absl::Now() - job.queued_at_));
  return {jobs_.at(job.key), job.request_};
}

void JobBoard::Report(Job& job, const v1::Progress& progress) {
  const Monitor::Lock lock(mutex_);
  job.progress_ = progress;
}

void JobBoard::Yield(Job& job) {
  const Monitor::Lock lock(mutex_);
  if (!job.is_cancelled) SetState(job, State::kElsewhere);
}

void JobBoard::Dismiss(Job& job, const SharedAnswer& answer) {
  const Monitor::Lock lock(mutex_);
  DismissLocked(job, answer);
}

void JobBoard::DismissWaiting(const absl::Status& status) {
  const SharedAnswer shared = Share(status);
  const Monitor::Lock lock(mutex_);
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    if (Job& job = *(next++)->second; job.state_ != State::kRunning) DismissLocked(job, shared);
  }
}

void JobBoard::End(Job& job, const SharedAnswer& answer) {
  const Monitor::Lock lock(mutex_);
  AnswerCallers(job, answer);
  Remove(job);
}

v1::Progress JobBoard::ProgressOf(std::string_view key) const {
  const Monitor::Lock lock(mutex_);
  const auto found = jobs_.find(key);
  if (found == jobs_.end()) return InPhase(v1::PHASE_QUEUED);
  Job& job = *found->second;
  if (job.state_ != State::kQueued) return job.progress_;
  v1::Progress progress = InPhase(v1::PHASE_QUEUED);
  progress.set_queue_position(static_cast<int>(queue_.CountAhead(job.tenant, &job)) + 1);
  return progress;
}

void JobBoard::Drain(absl::Time deadline) {
  const SharedAnswer refusal = Share(ShuttingDown());
  const auto is_empty = [this] { return jobs_.empty(); };
  Monitor::Lock lock(mutex_);
  is_draining_ = true;
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    if (Job& job = *(next++)->second; !IsWanted(job)) Remove(job);
  }
  lock.Await(is_empty, deadline);
  while (!jobs_.empty()) {
    Job& job = *jobs_.begin()->second;
    AnswerCallers(job, refusal);
    Remove(job);
  }
  is_cleared_ = true;
}

absl::Status JobBoard::AdmitLocked(const std::string& key, const Request& request,
                                   const Caller& caller) {
  if (is_draining_) return ShuttingDown();
  const bool is_new = !jobs_.contains(key);
  if (is_new) {
    const Admission::Load load{queue_.size(), queued_bytes_, queue_.SizeOf(request.tenant)};
    RETURN_IF_ERROR(admission_.Admit(caller, BytesOf(request), load, absl::Now()));
  }
  metrics_.requests.Add({{"source", is_new ? "new" : "shared"}}).Increment();
  return absl::OkStatus();
}

std::shared_ptr<JobBoard::Job> JobBoard::Add(const std::string& key, const std::string& tenant,
                                             int64_t bytes) {
  std::shared_ptr<Job>& job = jobs_[key];
  if (job == nullptr) {
    job = std::make_shared<Job>(key, tenant, bytes);
    queue_.Push(tenant, job.get());
    queued_bytes_ += bytes;
  }
  return job;
}

// To any state but `kRunning`.
void JobBoard::SetState(Job& job, State state) {
  if (job.state_ == State::kQueued) {
    queue_.Erase(job.tenant, &job);
    queued_bytes_ -= job.bytes;
  }
  std::erase(running_, &job);
  job.state_ = state;
  if (state == State::kQueued) {
    queue_.PushFirst(job.tenant, &job);
    queued_bytes_ += job.bytes;
  }
}

void JobBoard::AnswerCallers(Job& job, const SharedAnswer& answer) {
  for (const auto& [number, callback] : std::exchange(job.callers_, {})) callback(answer);
}

void JobBoard::DismissLocked(Job& job, const SharedAnswer& answer) {
  AnswerCallers(job, answer);
  if (!IsWanted(job)) Remove(job);
}

bool JobBoard::IsWanted(const Job& job) const {
  const bool is_running = job.state_ == State::kRunning;
  if (is_running && job.progress_.phase() == v1::PHASE_STORING) return true;
  return !job.callers_.empty() || (job.has_operations_ && (is_running || !is_draining_));
}

void JobBoard::Remove(Job& job) {
  if (job.is_cancelled.exchange(true)) return;
  SetState(job, State::kElsewhere);
  jobs_.erase(jobs_.find(job.key));
}

}  // namespace meshplan

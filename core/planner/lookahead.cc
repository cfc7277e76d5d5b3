#include "core/planner/lookahead.h"

namespace meshplan {

Lookahead::Lookahead(int threads) {
  while (this->threads() < threads) spares_.emplace_back([this] { Serve(); });
}

Lookahead::~Lookahead() {
  const absl::MutexLock lock(mutex_);
  is_closing_ = true;
}

void Lookahead::Add(Job& job) {
  const absl::MutexLock lock(mutex_);
  waiting_.push_back(&job);
}

void Lookahead::Run(Job& job) {
  std::erase(waiting_, &job);
  job.state = Job::kRunning;
  mutex_.unlock();
  job.run();
  mutex_.lock();
  job.state = Job::kDone;
}

void Lookahead::Serve() {
  const auto is_wanted = [this] { return is_closing_ || !waiting_.empty(); };
  const absl::MutexLock lock(mutex_);
  while (mutex_.Await(absl::Condition(&is_wanted)), !is_closing_) Run(*waiting_.front());
}

void Lookahead::Finish(Job& job) {
  const auto is_done = [&] { return job.state == Job::kDone; };
  const absl::MutexLock lock(mutex_);
  if (job.state == Job::kWaiting) Run(job);
  while (!is_done() && !waiting_.empty()) Run(*waiting_.front());
  mutex_.Await(absl::Condition(&is_done));
}

void Lookahead::Cancel(Job& job) {
  const auto is_idle = [&] { return job.state != Job::kRunning; };
  job.stop.request_stop();
  const absl::MutexLock lock(mutex_);
  std::erase(waiting_, &job);
  mutex_.Await(absl::Condition(&is_idle));
}

}  // namespace meshplan

#include "core/base/speculative_pool.h"

#include <system_error>

namespace meshplan {

SpeculativePool::SpeculativePool(int threads) {
  try {
    while (this->threads() < threads) spares_.emplace_back([this] { Serve(); });
  } catch (const std::system_error&) {
    return;  // A limit on memory or processes leaves no room for more, and none is needed.
  }
}

SpeculativePool::~SpeculativePool() {
  const absl::MutexLock lock(mutex_);
  is_closing_ = true;
}

void SpeculativePool::Add(Job& job) {
  const absl::MutexLock lock(mutex_);
  waiting_.push_back(&job);
}

void SpeculativePool::Run(Job& job) {
  std::erase(waiting_, &job);
  job.state = Job::kRunning;
  mutex_.unlock();
  job.run();
  mutex_.lock();
  job.state = Job::kDone;
}

void SpeculativePool::Serve() {
  const auto is_wanted = [this] { return is_closing_ || !waiting_.empty(); };
  const absl::MutexLock lock(mutex_);
  while (mutex_.Await(absl::Condition(&is_wanted)), !is_closing_) Run(*waiting_.front());
}

void SpeculativePool::Finish(Job& job) {
  const auto is_done = [&] { return job.state == Job::kDone; };
  const absl::MutexLock lock(mutex_);
  if (job.state == Job::kWaiting) Run(job);
  while (!is_done() && !waiting_.empty()) Run(*waiting_.front());
  mutex_.Await(absl::Condition(&is_done));
}

void SpeculativePool::Cancel(Job& job) {
  const auto is_idle = [&] { return job.state != Job::kRunning; };
  job.stop.request_stop();
  const absl::MutexLock lock(mutex_);
  std::erase(waiting_, &job);
  mutex_.Await(absl::Condition(&is_idle));
}

}  // namespace meshplan

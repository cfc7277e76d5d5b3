#include "server/jobs/admission.h"

#include "absl/strings/str_cat.h"
#include "server/rpc/status.h"

namespace meshplan {

absl::Status Admission::Admit(const Caller& caller, int64_t bytes, const Load& load,
                              absl::Time now) {
  constexpr absl::Duration kDelay = absl::Seconds(1);
  // An empty queue takes a job of any size, or that job could never run.
  if (load.jobs > 0 && (load.jobs >= limits_.jobs || load.bytes + bytes > limits_.bytes)) {
    return Busy(
        absl::StrCat("the queue is full, with ", load.jobs, " jobs of ", load.bytes, " bytes"),
        kDelay);
  }
  if (caller.credential.empty()) return absl::OkStatus();
  if (load.jobs_of_tenant >= limits_.jobs_per_tenant) {
    return Busy(absl::StrCat("the tenant has ", load.jobs_of_tenant, " jobs in the queue"), kDelay);
  }

  // A token bucket, kept as the time at which it is full again. Each job puts that off by
  // `interval`, and a full bucket needs no entry.
  absl::erase_if(refilled_at_, [&](const auto& entry) { return entry.second <= now; });
  absl::Time& refilled = refilled_at_.try_emplace(caller.credential, now).first->second;
  const absl::Duration interval = absl::Seconds(1) / limits_.jobs_per_second;
  const absl::Duration wait = refilled - now - (limits_.burst - 1) * interval;
  if (wait > absl::ZeroDuration()) {
    return Busy(
        absl::StrCat("the caller starts more than ", limits_.jobs_per_second, " new jobs a second"),
        wait);
  }
  refilled += interval;
  return absl::OkStatus();
}

}  // namespace meshplan

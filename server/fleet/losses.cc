#include "server/fleet/losses.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "core/base/status.h"
#include "server/base/log.h"

namespace meshplan {
namespace {

constexpr int kMaxCrashes = 2;
// The kernel's out-of-memory killer may pick the same job each time. So after some kills it waits
// longer and longer, which leaves the machine to the other jobs.
constexpr int kKillsWithoutPause = 8;
constexpr absl::Duration kPausePerKill = absl::Milliseconds(250), kLongestPause = absl::Seconds(10);

const char* CauseOf(const absl::Status& error) {
  if (absl::IsAborted(error)) return "crash";
  if (absl::IsResourceExhausted(error)) return "memory";
  return absl::IsDeadlineExceeded(error) ? "overrun" : "kill";
}

}  // namespace

absl::Status Losses::Note(const absl::Status& error) {
  if (absl::IsCancelled(error)) return error;
  metrics_.worker_losses.Add({{"cause", CauseOf(error)}}).Increment();
  Log(absl::LogSeverity::kWarning, "lost a worker",
      {{"cause", CauseOf(error)}, {"error", error.message()}});
  if (!IsLoss(error)) return error;
  if (absl::IsAborted(error)) {
    if (++crashes_ < kMaxCrashes) return absl::OkStatus();
    return Prefixed(error, "the graph crashed two workers; of the second, ");
  }
  const absl::Time end =
      absl::Now() + std::min(kPausePerKill * (++kills_ - kKillsWithoutPause), kLongestPause);
  while (absl::Now() < end && !dispatch_.is_cancelled) absl::SleepFor(absl::Milliseconds(20));
  return absl::OkStatus();
}

}  // namespace meshplan

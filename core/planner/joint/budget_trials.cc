#include "core/planner/joint/budget_trials.h"

#include <algorithm>
#include <limits>

#include "core/base/status.h"
#include "core/base/tuning.h"

namespace meshplan {
namespace {

// An estimate may count bytes that the replay does not have, and then it moves faster than that.
double EstimatedPerByte(const Trial& a, const Trial& b) {
  if (a.peak == b.peak) return 1;
  return std::clamp((a.estimate - b.estimate) / (a.peak - b.peak), 1.0,
                    kTuning.max_estimated_per_byte);
}

}  // namespace

absl::Status TryBudgets(
    int64_t budget, double allowed, Deadline& deadline,
    absl::FunctionRef<absl::StatusOr<std::optional<Trial>>(double allowed)> propose) {
  // The most that was allowed with success, and the least estimate that failed.
  double fits = 0, fails = std::numeric_limits<double>::infinity();
  std::optional<Trial> before;
  for (int round = 0; round < kTuning.max_trials && !deadline.Check(); ++round) {
    ASSIGN_OR_RETURN(const std::optional<Trial> trial, propose(allowed));
    if (!trial) break;
    const double room = budget - trial->peak;
    if (room >= 0) {
      fits = std::max({fits, trial->estimate, allowed});
    } else {
      fails = std::min(fails, trial->estimate);
    }
    allowed = trial->estimate + room * (before ? EstimatedPerByte(*before, *trial) : 1);
    before = trial;
    const double settled = fits * (1 + kTuning.significant_share);
    if ((room >= 0 ? allowed <= settled : trial->is_smallest) || fails <= settled) break;
    if (allowed <= fits || allowed >= fails) allowed = (fits + fails) / 2;
  }
  return absl::OkStatus();
}

}  // namespace meshplan

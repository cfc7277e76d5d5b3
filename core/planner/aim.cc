#include "core/planner/aim.h"

#include <algorithm>
#include <limits>

#include "core/graph/status.h"

namespace meshplan {

absl::Status Aim(int64_t budget, double allowed, Deadline& deadline,
                 absl::FunctionRef<absl::StatusOr<std::optional<Shot>>(double allowed)> shoot) {
  constexpr int kMaxRounds = 6;
  // The most that was allowed with success, and the least estimate that failed.
  double fits = 0, fails = std::numeric_limits<double>::infinity();
  for (int round = 0; round < kMaxRounds && !deadline.Check(); ++round) {
    ASSIGN_OR_RETURN(const std::optional<Shot> shot, shoot(allowed));
    if (!shot) break;
    const double room = budget - shot->peak;
    if (room >= 0) {
      fits = std::max({fits, shot->estimate, allowed});
    } else {
      fails = std::min(fails, shot->estimate);
    }
    allowed = shot->estimate + room;
    const double settled = fits * (1 + kSignificant);
    if ((room >= 0 ? allowed <= settled : shot->is_smallest) || fails <= settled) break;
    if (allowed <= fits || allowed >= fails) allowed = (fits + fails) / 2;
  }
  return absl::OkStatus();
}

}  // namespace meshplan

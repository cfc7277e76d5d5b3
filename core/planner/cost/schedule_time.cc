#include "core/planner/cost/schedule_time.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

namespace meshplan {

double ScheduleSeconds(const Schedule& schedule, absl::Span<const PassSeconds> stages) {
  // By stage, direction and micro-batch.
  std::vector<std::array<std::vector<double>, 2>> ends(stages.size());
  std::vector<double> clocks(schedule.meshes);
  std::vector<size_t> next(schedule.meshes);
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (int mesh = 0; mesh < schedule.meshes; ++mesh) {
      for (size_t& at = next[mesh]; at < schedule.actions[mesh].size(); ++at, has_moved = true) {
        const Action& action = schedule.actions[mesh][at];
        if (!action.is_pass()) continue;
        const bool back = action.is_backward();
        if (const int sender = action.stage + (back ? 1 : -1);
            0 <= sender && sender < ends.size()) {
          if (ends[sender][back].size() <= action.micro_batch) break;
          clocks[mesh] = std::max(clocks[mesh], ends[sender][back][action.micro_batch]);
        }
        clocks[mesh] += back ? stages[action.stage].backward : stages[action.stage].forward;
        ends[action.stage][back].push_back(clocks[mesh]);
      }
    }
  }
  return std::ranges::max(clocks);
}

}  // namespace meshplan

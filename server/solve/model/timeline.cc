#include "server/solve/model/timeline.h"

#include <algorithm>
#include <tuple>

namespace meshplan::strategies {

Timeline::Timeline(const Problem& problem) : spans(problem.nodes.size()) {
  if (!problem.usage_limit) return;
  std::vector<std::tuple<int64_t, bool, int>> events;
  for (int i = 0; i < problem.nodes.size(); ++i) {
    const Node& node = problem.nodes[i];
    if (node.begin >= node.end) continue;
    events.emplace_back(node.begin, true, i);
    events.emplace_back(node.end, false, i);
  }
  std::ranges::sort(events);

  Total least = 0, most = 0;
  bool rising = false;
  for (const auto& [time, begins, node] : events) {
    if (rising && !begins && most > *problem.usage_limit) {
      room.push_back(*problem.usage_limit - least);
    }
    rising = begins;
    (begins ? spans[node].begin : spans[node].end) = static_cast<int>(room.size());
    const auto [low, high] = std::ranges::minmax(problem.nodes[node].usages);
    least += begins ? low : -low;
    most += begins ? high : -high;
  }
}

}  // namespace meshplan::strategies

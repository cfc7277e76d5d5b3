#include "server/solve/model/problem.h"

#include <algorithm>
#include <utility>

namespace meshplan::strategies {

Total CostOf(const Problem& problem, const Edge& edge, const Strategies& strategies) {
  const size_t columns = problem.nodes[edge.to].costs.size();
  return problem.tables[edge.table][strategies[edge.from] * columns + strategies[edge.to]];
}

Total CostOf(const Problem& problem, const Strategies& strategies) {
  Total cost = 0;
  for (int i = 0; i < problem.nodes.size(); ++i) cost += problem.nodes[i].costs[strategies[i]];
  for (const Edge& edge : problem.edges) cost += CostOf(problem, edge, strategies);
  return cost;
}

Total PeakUsage(const Problem& problem, const Strategies& strategies) {
  std::vector<std::pair<int64_t, int64_t>> changes;  // At one time, releases sort first.
  for (int i = 0; i < problem.nodes.size(); ++i) {
    const Node& node = problem.nodes[i];
    if (node.begin >= node.end) continue;
    changes.emplace_back(node.begin, node.usages[strategies[i]]);
    changes.emplace_back(node.end, -node.usages[strategies[i]]);
  }
  std::ranges::sort(changes);
  Total usage = 0, peak = 0;
  for (const auto& [time, change] : changes) peak = std::max(peak, usage += change);
  return peak;
}

bool Fits(const Problem& problem, const Strategies& strategies) {
  return !problem.usage_limit || PeakUsage(problem, strategies) <= *problem.usage_limit;
}

Strategies LeastUsage(const Problem& problem) {
  Strategies strategies;
  strategies.reserve(problem.nodes.size());
  for (const Node& node : problem.nodes) {
    strategies.push_back(std::ranges::min_element(node.usages) - node.usages.begin());
  }
  return strategies;
}

}  // namespace meshplan::strategies

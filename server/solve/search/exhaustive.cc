#include "server/solve/search/exhaustive.h"

#include <algorithm>
#include <vector>

#include "server/solve/model/timeline.h"

namespace meshplan::strategies {
namespace {

class DepthFirst {
 public:
  DepthFirst(const Problem& problem, int64_t max_work, Strategies& best)
      : problem_(problem),
        timeline_(problem),
        work_left_(max_work),
        best_(best),
        best_cost_(CostOf(problem, best)),
        chosen_(best.size()),
        edges_(best.size()),
        least_from_(best.size() + 1) {
    for (const Edge& edge : problem.edges) {
      const int last = std::max(edge.from, edge.to);
      edges_[last].push_back(edge);
      least_from_[last] += std::ranges::min(problem.tables[edge.table]);
    }
    for (int node = static_cast<int>(best.size()) - 1; node >= 0; --node) {
      least_from_[node] += least_from_[node + 1] + std::ranges::min(problem.nodes[node].costs);
    }
  }

  // The nodes before `node` are chosen, at `cost`.
  bool Visit(int node, Total cost) {
    if (cost + least_from_[node] >= best_cost_) return true;
    if (node == chosen_.size()) {
      best_ = chosen_;
      best_cost_ = cost;
      return true;
    }
    const std::vector<int64_t>& usages = problem_.nodes[node].usages;
    const int64_t least = std::ranges::min(usages);
    const Span span = timeline_.spans[node];
    for (int strategy = 0; strategy < usages.size(); ++strategy) {
      work_left_ -= 1 + edges_[node].size() + span.end - span.begin;
      if (work_left_ < 0) return false;
      chosen_[node] = strategy;
      if (Use(span, usages[strategy] - least) && !Visit(node + 1, cost + Added(node))) return false;
      Use(span, least - usages[strategy]);
    }
    return true;
  }

 private:
  // Returns whether it fits.
  bool Use(Span span, int64_t usage) {
    bool fits = true;
    for (int moment = span.begin; moment < span.end; ++moment) {
      fits &= (timeline_.room[moment] -= usage) >= 0;
    }
    return fits;
  }

  Total Added(int node) const {
    Total cost = problem_.nodes[node].costs[chosen_[node]];
    for (const Edge& edge : edges_[node]) cost += CostOf(problem_, edge, chosen_);
    return cost;
  }

  const Problem& problem_;
  Timeline timeline_;
  int64_t work_left_;
  Strategies& best_;
  Total best_cost_;
  Strategies chosen_;
  std::vector<std::vector<Edge>> edges_;  // By their later node.
  std::vector<Total> least_from_;         // That a node and all later ones add.
};

}  // namespace

bool SearchExhaustively(const Problem& problem, int64_t max_work, Strategies& best) {
  constexpr int kMaxDepth = 1000;
  return problem.nodes.size() <= kMaxDepth && DepthFirst(problem, max_work, best).Visit(0, 0);
}

}  // namespace meshplan::strategies

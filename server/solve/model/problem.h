// The problem of `meshplan solve strategies`, as its file states it. Costs, usages and times are
// whole numbers in the file's own units.

#ifndef MESHPLAN_SERVER_SOLVE_MODEL_PROBLEM_H_
#define MESHPLAN_SERVER_SOLVE_MODEL_PROBLEM_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/numeric/int128.h"

namespace meshplan::strategies {

using Total = absl::int128;           // A sum of costs or of usages.
using Strategies = std::vector<int>;  // One for each node.

struct Node {
  int64_t begin = 0, end = 0;          // It uses memory at the times t with begin <= t < end.
  std::vector<int64_t> costs, usages;  // By strategy; at least one. No usage is negative.
};

// Costs `table[s * n + t]`, where `from` has strategy s, and `to` has strategy t of n.
struct Edge {
  int from = 0, to = 0;
  int table = 0;  // An index into Problem::tables.
};

// Choose a strategy for each node, for the least cost of nodes and edges together. At no time may
// the usages add up to more than the limit.
//
//     node 0   ==========            cost 15       usage 10
//     node 1       ==========        cost 55 | 65  usage 25 | 20
//     edge 0-1                       cost 30 | 40
//              ---------------> time
struct Problem {
  std::vector<Node> nodes;
  std::vector<Edge> edges;
  std::vector<std::vector<int64_t>> tables;
  std::optional<int64_t> usage_limit;
};

Total CostOf(const Problem& problem, const Edge& edge, const Strategies& strategies);
Total CostOf(const Problem& problem, const Strategies& strategies);
Total PeakUsage(const Problem& problem, const Strategies& strategies);
bool Fits(const Problem& problem, const Strategies& strategies);

// Each node's strategy of least usage. No cost forbids a choice, so if these do not fit, none do.
Strategies LeastUsage(const Problem& problem);

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_MODEL_PROBLEM_H_

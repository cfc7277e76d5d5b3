#include "tests/server/solve/oracles.h"

#include <algorithm>
#include <limits>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "interfaces/highs_c_api.h"

namespace meshplan::strategies {
namespace {

Total Peak(const Problem& problem, const Strategies& strategies) {
  Total peak = 0;
  for (const Node& starting : problem.nodes) {
    Total usage = 0;
    for (int i = 0; const Node& node : problem.nodes) {
      const int64_t own = node.usages.at(strategies.at(i++));
      if (node.begin <= starting.begin && starting.begin < node.end) usage += own;
    }
    peak = std::max(peak, usage);
  }
  return peak;
}

// A program of equations, built column by column.
class Program {
 public:
  using Terms = std::vector<std::pair<int, double>>;

  int AddRows(size_t count, double sum) {
    sums_.resize(sums_.size() + count, sum);
    return static_cast<int>(sums_.size() - count);
  }

  int AddColumn(double cost, double upper, bool is_integer, const Terms& terms) {
    starts_.push_back(static_cast<HighsInt>(rows_.size()));
    for (const auto& [row, factor] : terms) {
      rows_.push_back(row);
      factors_.push_back(factor);
    }
    costs_.push_back(cost);
    uppers_.push_back(upper);
    types_.push_back(is_integer ? kHighsVarTypeInteger : kHighsVarTypeContinuous);
    return static_cast<int>(costs_.size()) - 1;
  }

  // The columns' values, if it found any.
  std::vector<double> Solve(double seconds) const {
    void* const highs = Highs_create();
    Highs_setBoolOptionValue(highs, "output_flag", 0);
    Highs_setDoubleOptionValue(highs, "mip_rel_gap", 0);
    Highs_setDoubleOptionValue(highs, "time_limit", seconds);
    std::vector<double> values(costs_.size());
    Highs_passMip(highs, costs_.size(), sums_.size(), rows_.size(), kHighsMatrixFormatColwise,
                  kHighsObjSenseMinimize, 0, costs_.data(), values.data(), uppers_.data(),
                  sums_.data(), sums_.data(), starts_.data(), rows_.data(), factors_.data(),
                  types_.data());
    Highs_run(highs);
    HighsInt status = 0;
    Highs_getIntInfoValue(highs, "primal_solution_status", &status);
    Highs_getSolution(highs, values.data(), nullptr, nullptr, nullptr);
    Highs_destroy(highs);
    if (status != kHighsSolutionStatusFeasible) values.clear();
    return values;
  }

 private:
  std::vector<double> sums_, costs_, uppers_, factors_;
  std::vector<HighsInt> starts_, rows_, types_;
};

// A column holds the usage at each time, and a row says how it changes. Returns the rows by time.
std::map<int64_t, int> AddUsage(const Problem& problem, double unit, Program& program) {
  std::map<int64_t, int> rows;
  if (!problem.usage_limit) return rows;
  for (const Node& node : problem.nodes) rows.insert({{node.begin, 0}, {node.end, 0}});
  for (auto& [time, row] : rows) row = program.AddRows(1, 0);
  for (const auto& [time, row] : rows) {
    if (time == rows.rbegin()->first) break;
    program.AddColumn(0, *problem.usage_limit / unit, false, {{row, -1}, {row + 1, 1}});
  }
  return rows;
}

}  // namespace

Problem RandomProblem(const Recipe& recipe, int seed) {
  std::mt19937_64 random(seed);
  const auto below = [&](uint64_t limit) { return static_cast<int64_t>(random() % limit); };
  const auto happens = [&](double share) { return below(1000) < 1000 * share; };
  const auto cost = [&] {
    return happens(recipe.forbidden) ? kForbidden : recipe.least_cost + below(recipe.max_cost);
  };
  Problem problem;
  Strategies lowest, any;
  for (int i = 0; i < recipe.nodes; ++i) {
    Node& node = problem.nodes.emplace_back(Node{.begin = below(10)});
    node.end = node.begin + below(8);
    for (int64_t count = 1 + below(recipe.max_strategies); count > 0; --count) {
      node.costs.push_back(cost());
      node.usages.push_back(below(recipe.max_usage));
    }
    lowest.push_back(std::ranges::min_element(node.usages) - node.usages.begin());
    any.push_back(below(node.usages.size()));
  }
  for (int i = 0; i < recipe.edges; ++i) {
    const Edge edge{static_cast<int>(below(recipe.nodes)), static_cast<int>(below(recipe.nodes)),
                    i};
    problem.edges.push_back(edge);
    std::vector<int64_t>& table = problem.tables.emplace_back();
    const size_t columns = problem.nodes[edge.to].costs.size();
    const bool is_tie = happens(recipe.ties);
    for (size_t row = 0; row < problem.nodes[edge.from].costs.size(); ++row) {
      for (size_t column = 0; column < columns; ++column) {
        table.push_back(is_tie && column != row % columns ? kForbidden : cost());
      }
    }
  }
  const Total least = Peak(problem, lowest);
  const Total limit = happens(0.05) ? least - 1 : (least + Peak(problem, any)) / 2;
  if (!happens(0.1)) {
    problem.usage_limit =
        static_cast<int64_t>(std::clamp<Total>(limit, 0, std::numeric_limits<int64_t>::max()));
  }
  return problem;
}

std::optional<Total> Validate(const Problem& problem, const Strategies& strategies) {
  if (problem.usage_limit && Peak(problem, strategies) > *problem.usage_limit) return std::nullopt;
  Total cost = 0;
  for (int i = 0; const Node& node : problem.nodes) cost += node.costs.at(strategies.at(i++));
  for (const auto& [from, to, table] : problem.edges) {
    cost +=
        problem.tables[table][strategies[from] * problem.nodes[to].costs.size() + strategies[to]];
  }
  return cost;
}

std::optional<Total> BruteForce(const Problem& problem) {
  std::optional<Total> best;
  for (Strategies strategies(problem.nodes.size());;) {
    const std::optional<Total> cost = Validate(problem, strategies);
    if (cost && (!best || cost < best)) best = cost;
    size_t i = 0;
    while (i < strategies.size() && ++strategies[i] == problem.nodes[i].costs.size()) {
      strategies[i++] = 0;
    }
    if (i == strategies.size()) return best;
  }
}

Strategies SolveWithHighs(const Problem& problem, double seconds) {
  Program program;
  const double unit = std::max(1.0, problem.usage_limit.value_or(0) / 1e6);
  const std::map<int64_t, int> usage_rows = AddUsage(problem, unit, program);

  // An edge's entries add up, along each of its nodes, to that node's strategies.
  std::vector<std::vector<int>> edge_rows(problem.nodes.size());
  for (const auto& [from, to, table] : problem.edges) {
    const size_t rows = problem.nodes[from].costs.size(), columns = problem.nodes[to].costs.size();
    const int first_row = edge_rows[from].emplace_back(program.AddRows(rows, 0));
    const int first_column = edge_rows[to].emplace_back(program.AddRows(columns, 0));
    for (size_t entry = 0; entry < rows * columns; ++entry) {
      if (problem.tables[table][entry] >= kForbidden) continue;
      program.AddColumn(problem.tables[table][entry], 1, false,
                        {{first_row + entry / columns, 1}, {first_column + entry % columns, 1}});
    }
  }
  std::vector<int> first_columns;
  for (int i = 0; i < problem.nodes.size(); ++i) {
    const Node& node = problem.nodes[i];
    const int one = program.AddRows(1, 1);
    for (int s = 0; s < node.costs.size(); ++s) {
      Program::Terms terms = {{one, 1}};
      for (int row : edge_rows[i]) terms.emplace_back(row + s, -1);
      if (problem.usage_limit && node.begin < node.end) {
        terms.emplace_back(usage_rows.at(node.begin), node.usages[s] / unit);
        terms.emplace_back(usage_rows.at(node.end), -node.usages[s] / unit);
      }
      const bool is_allowed = node.costs[s] < kForbidden;
      const int column = program.AddColumn(is_allowed ? node.costs[s] : 0, is_allowed, true, terms);
      if (s == 0) first_columns.push_back(column);
    }
  }

  Strategies strategies;
  const std::vector<double> values = program.Solve(seconds);
  for (int i = 0; i < problem.nodes.size() && !values.empty(); ++i) {
    const double* first = &values[first_columns[i]];
    strategies.push_back(std::max_element(first, first + problem.nodes[i].costs.size()) - first);
  }
  return strategies;
}

}  // namespace meshplan::strategies

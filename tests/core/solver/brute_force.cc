#include "tests/core/solver/brute_force.h"

#include <algorithm>
#include <functional>
#include <map>
#include <ranges>
#include <utility>

namespace meshplan {
namespace {

using CostsByEnds = std::map<std::pair<int, int>, std::vector<Cost>>;

Cost CostOf(const CostGraph& graph, const std::vector<Term>& terms, const Assignment& values) {
  Cost cost;
  for (const Term& term : terms) {
    size_t index = 0;
    for (Variable v : graph.scopes[term.scope]) index = index * graph.domains[v] + values[v];
    for (auto field : Cost::kFields) cost.*field += term.unit.*field * (*term.table)[index];
  }
  return cost;
}

// A cost that is no lower than another in any field cannot help, so it is left out.
CostsByEnds AllCosts(const Subproblem& subproblem) {
  const auto at_most = [](const Cost& a, const Cost& b) {
    return std::ranges::all_of(Cost::kFields, [&](auto field) { return a.*field <= b.*field; });
  };
  CostsByEnds all;
  for (const std::vector<Term>& terms : subproblem.variants) {
    ForEachAssignment(subproblem.graph.domains, [&](const Assignment& values) {
      const Cost cost = CostOf(subproblem.graph, terms, values);
      std::vector<Cost>& costs = all[{values[kInput], values[kOutput]}];
      if (std::ranges::any_of(costs, [&](const Cost& c) { return at_most(c, cost); })) return;
      std::erase_if(costs, [&](const Cost& c) { return at_most(cost, c); });
      costs.push_back(cost);
    });
  }
  return all;
}

}  // namespace

void ForEachAssignment(const std::vector<int>& domains,
                       absl::FunctionRef<void(const Assignment&)> visit) {
  Assignment values(domains.size());
  for (size_t carry = 0; carry < values.size();) {
    visit(values);
    for (carry = 0; carry < values.size() && ++values[carry] == domains[carry];)
      values[carry++] = 0;
  }
}

Outcome Simulate(const std::vector<Cost>& stages, double traffic_weight) {
  Outcome outcome;
  double live = 0;
  const auto allocate = [&](double bytes) {
    outcome.peak_bytes = std::max(outcome.peak_bytes, live += bytes);
  };
  for (const Cost& stage : stages) {
    outcome.seconds += stage.seconds + traffic_weight * stage.traffic_seconds;
    allocate(stage.resident + stage.kept);
  }
  for (const Cost& stage : std::views::reverse(stages)) {
    allocate(stage.working);
    live -= stage.working + stage.kept;
    live += stage.gradient;
  }
  for (const Cost& stage : stages) allocate(stage.update);
  return outcome;
}

std::vector<Outcome> BruteForce(const Problem& problem, double traffic_weight) {
  std::vector<CostsByEnds> options(problem.subproblems.size());
  std::ranges::transform(problem.subproblems, options.begin(), AllCosts);
  std::map<double, double> fastest;  // By peak.
  std::vector<Cost> chosen;
  const std::function<void(int)> extend = [&](int input) {
    if (chosen.size() == problem.stages.size()) {
      const auto [seconds, peak] = Simulate(chosen, traffic_weight);
      double& least = fastest.try_emplace(peak, seconds).first->second;
      least = std::min(least, seconds);
      return;
    }
    for (const auto& [ends, costs] : options[problem.stages[chosen.size()]]) {
      if (ends.first != input) continue;
      for (const Cost& cost : costs) {
        chosen.push_back(cost);
        extend(ends.second);
        chosen.pop_back();
      }
    }
  };
  extend(0);
  std::vector<Outcome> front;
  for (const auto& [peak, seconds] : fastest) {
    if (front.empty() || seconds < front.back().seconds) front.push_back({seconds, peak});
  }
  return front;
}

}  // namespace meshplan

#include "core/solver/problem.h"

#include <algorithm>
#include <utility>

namespace meshplan {

void Cost::Add(const Cost& unit, double amount) {
  for (auto field : kFields) this->*field += unit.*field * amount;
}

std::vector<Elimination> Eliminations(const Problem& problem) {
  std::vector<Elimination> eliminations;
  eliminations.reserve(problem.subproblems.size());
  for (const Subproblem& subproblem : problem.subproblems)
    eliminations.emplace_back(subproblem.graph);
  return eliminations;
}

Choice MakeChoice(const Subproblem& subproblem, int variant, Assignment values) {
  const CostGraph& graph = subproblem.graph;
  Cost cost;
  for (const Term& term : subproblem.variants[variant]) {
    cost.Add(term.unit, (*term.table)[graph.Index(graph.scopes[term.scope], values)]);
  }
  return {variant, std::move(values), cost};
}

std::array<std::pair<double Cost::*, Span>, 5> Lifetimes(int stage, int stages) {
  const Moment own = BackwardOf(stage, stages), update = stages, end = update + 1;
  return {{{&Cost::resident, {0, end}},
           {&Cost::kept, {0, own + 1}},
           {&Cost::working, {own, own + 1}},
           {&Cost::gradient, {own + 1, end}},
           {&Cost::update, {update, end}}}};
}

Cost WeightsOf(int stage, int stages, double traffic_weight, const Prices& prices) {
  Cost weights{.seconds = 1, .traffic_seconds = traffic_weight};
  for (const auto& [kind, span] : Lifetimes(stage, stages)) weights.*kind = prices.Of(span);
  return weights;
}

Solution::Solution(std::vector<Choice> all, double traffic_weight) : choices(std::move(all)) {
  const int stages = static_cast<int>(choices.size());
  Tally live(stages + 1);
  for (int stage = 0; stage < stages; ++stage) {
    const Cost& cost = choices[stage].cost;
    seconds += cost.seconds + traffic_weight * cost.traffic_seconds;
    for (const auto& [kind, span] : Lifetimes(stage, stages)) live.Add(span, cost.*kind);
  }
  bytes = std::move(live).ByMoment();
  peak_bytes = std::ranges::max(bytes);
}

}  // namespace meshplan

#include "core/solver/problem.h"

#include <utility>

namespace meshplan {

void Cost::Add(const Cost& unit, double amount) {
  for (auto field : kFields) this->*field += unit.*field * amount;
}

double Cost::Dot(const Cost& weights) const {
  double sum = 0;
  for (auto field : kFields) sum += this->*field * weights.*field;
  return sum;
}

Choice MakeChoice(const Subproblem& subproblem, int variant, Assignment values) {
  const CostGraph& graph = subproblem.graph;
  Cost cost;
  for (const Term& term : subproblem.variants[variant]) {
    cost.Add(term.unit, (*term.table)[graph.Index(graph.scopes[term.scope], values)]);
  }
  return {variant, std::move(values), cost};
}

Cost LiveAt(Moment moment, int stage, int stages) {
  if (moment == stages) return {.resident = 1, .gradient = 1, .update = 1};
  if (stage > moment) return {.resident = 1, .gradient = 1};
  return {.resident = 1, .kept = 1, .working = stage == moment ? 1.0 : 0.0};
}

Solution::Solution(std::vector<Choice> all, double traffic_weight) : choices(std::move(all)) {
  const int stages = static_cast<int>(choices.size());
  for (const Choice& choice : choices) {
    seconds += choice.cost.seconds + traffic_weight * choice.cost.traffic_seconds;
  }
  peak_moment = stages;
  peak_bytes = BytesAt(stages);
  double live = 0;  // Between two backwards.
  for (const Choice& choice : choices) live += choice.cost.resident + choice.cost.kept;
  for (Moment moment = stages - 1; moment >= 0; --moment) {
    const Cost& cost = choices[moment].cost;
    if (live + cost.working > peak_bytes) {
      peak_bytes = live + cost.working;
      peak_moment = moment;
    }
    live += cost.gradient - cost.kept;
  }
}

double Solution::BytesAt(Moment moment) const {
  const int stages = static_cast<int>(choices.size());
  double bytes = 0;
  for (int stage = 0; stage < stages; ++stage) {
    bytes += choices[stage].cost.Dot(LiveAt(moment, stage, stages));
  }
  return bytes;
}

}  // namespace meshplan

// Collects promising choices, and combines them stage by stage against a budget. A price alone
// cannot do that, since equal stages all change their choice at the same price.

#ifndef MESHPLAN_CORE_SOLVER_COMBINER_H_
#define MESHPLAN_CORE_SOLVER_COMBINER_H_

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/solver/problem.h"

namespace meshplan {

class Combiner {
 public:
  struct Result {
    std::optional<Solution> solution;
    bool exact = true;  // No combination of the collected choices is better.
  };

  // It refers to `problem`.
  Combiner(const Problem& problem, double traffic_weight);

  // Offers the choice to all stages of the same subproblem.
  void Add(int stage, Choice choice);

  std::vector<Choice> ChoicesOf(int stage) const;

  // The combination whose seconds and priced bytes are the least.
  Solution Cheapest(const Prices& prices) const;

  // The fastest combination within `budget`. Beyond `width` partial solutions at a stage, those
  // that are close in memory are merged into the fastest.
  Result Fastest(double budget, int width) const;

  // The same among the combinations whose choices have at most `most_slack` in all. Of those that
  // are merged, the one with the least stays.
  using Slack = absl::FunctionRef<double(int stage, const Choice&)>;
  Result Fastest(double budget, int width, Slack slack, double most_slack) const;

  // Limits the working memory of all stages to the most that any of them must have. Within that,
  // each takes its fastest choice that has the same ends and holds no more otherwise.
  Solution Levelled(Solution solution) const;

 private:
  // By input and output. No choice of a list is at least as good as another in every respect.
  using Pool = std::map<std::pair<int, int>, std::vector<Choice>>;

  double SecondsOf(const Choice& choice) const {
    return choice.cost.seconds + traffic_weight_ * choice.cost.traffic_seconds;
  }
  // The stages that have one subproblem, one input and one output.
  std::vector<std::vector<int>> Swappable(const std::vector<Choice>& choices) const;
  std::vector<Choice> Uniform(Solution solution, double budget) const;
  Solution Tidied(std::vector<Choice> choices, double budget) const;

  const Problem& problem_;
  double traffic_weight_;
  std::vector<Pool> pools_;  // By subproblem.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SOLVER_COMBINER_H_

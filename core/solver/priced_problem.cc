#include "core/solver/priced_problem.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <tuple>
#include <utility>

namespace meshplan {
namespace {

std::vector<Table> PricedTables(const CostGraph& graph, const std::vector<Term>& terms,
                                const Cost& weights) {
  std::vector<Table> tables;
  tables.reserve(graph.scopes.size() + graph.domains.size());  // Elimination appends its own.
  for (const Scope& scope : graph.scopes) tables.emplace_back(graph.TableSize(scope));
  for (const Term& term : terms) {
    const auto weight = static_cast<float>(term.unit.Dot(weights));
    if (weight == 0) continue;
    Table& sum = tables[term.scope];
    std::ranges::transform(sum, *term.table, sum.begin(),
                           [weight](float total, float entry) { return total + weight * entry; });
  }
  return tables;
}

void KeepLeast(Table& least, const Table& other) {
  if (least.empty()) least = other;
  std::ranges::transform(least, other, least.begin(), std::ranges::min);
}

// The least cost by a stage's output, given that by its input.
std::vector<double> Through(const std::vector<double>& by_input, const Table& matrix) {
  std::vector<double> by_output(matrix.size() / by_input.size(), kInfinity);
  auto cost = matrix.begin();
  for (double so_far : by_input) {
    for (double& least : by_output) least = std::min(least, so_far + *cost++);
  }
  return by_output;
}

std::shared_ptr<PricedProblem::Kind> Solved(const Subproblem& subproblem,
                                            const Elimination& elimination, const Cost& weights) {
  auto kind = std::make_shared<PricedProblem::Kind>();
  kind->weights = weights;
  for (const std::vector<Term>& terms : subproblem.variants) {
    const Elimination::Result& result = kind->variants.emplace_back(
        elimination.Solve(PricedTables(subproblem.graph, terms, weights)));
    KeepLeast(kind->costs, result.costs());
    KeepLeast(kind->bounds, result.bounds());
  }
  return kind;
}

}  // namespace

PricedProblem::PricedProblem(const Problem& problem, absl::Span<const Elimination> eliminations,
                             double traffic_weight, Prices prices, Kinds& known)
    : problem_(problem), prices_(std::move(prices)), best_({}, traffic_weight) {
  SolveKinds(eliminations, traffic_weight, known);
  to_end_ = CostsToEnd(&Kind::costs);
  bounds_to_end_ = CostsToEnd(&Kind::bounds);
  best_ = Solution(BestChoices(), traffic_weight);
}

double PricedProblem::Bound(double budget, const Prefix& prefix) const {
  const double least = std::transform_reduce(prefix.bounds.begin(), prefix.bounds.end(),
                                             bounds_to_end_[prefix.stages].begin(), kInfinity,
                                             std::ranges::min, std::plus());
  return prices_.total() == 0 ? least : least - prices_.total() * budget;  // It may be infinite.
}

PricedProblem::Prefix PricedProblem::Extended(const Prefix& prefix, int variant) const {
  return {prefix.stages + 1,
          Through(prefix.bounds, kinds_[prefix.stages]->variants[variant].bounds())};
}

const Subproblem& PricedProblem::SubproblemOf(int stage) const {
  return problem_.subproblems[problem_.stages[stage]];
}

void PricedProblem::SolveKinds(absl::Span<const Elimination> eliminations, double traffic_weight,
                               Kinds& known) {
  const int stages = static_cast<int>(problem_.stages.size());
  for (int stage = 0; stage < stages; ++stage) {
    const int index = problem_.stages[stage];
    const Cost weights = WeightsOf(stage, stages, traffic_weight, prices_);
    std::shared_ptr<Kind>& kind = known[{index, weights}];
    if (!kind) kind = Solved(SubproblemOf(stage), eliminations[index], weights);
    kinds_.push_back(kind);
  }
}

std::vector<std::vector<double>> PricedProblem::CostsToEnd(Table Kind::* matrix) const {
  std::vector<std::vector<double>> to_end(kinds_.size() + 1, {0.0});
  for (int stage = static_cast<int>(kinds_.size()) - 1; stage >= 0; --stage) {
    const Table& costs = (*kinds_[stage]).*matrix;
    const std::vector<double>& next = to_end[stage + 1];
    to_end[stage].assign(costs.size() / next.size(), kInfinity);
    auto cost = costs.begin();
    for (double& least : to_end[stage]) {
      for (double rest : next) least = std::min(least, *cost++ + rest);
    }
  }
  return to_end;
}

std::vector<Choice> PricedProblem::BestChoices() const {
  std::vector<Choice> choices;
  std::map<std::tuple<const Kind*, int, int>, int> first_stage_with;
  for (int stage = 0, input = 0; stage < kinds_.size(); ++stage) {
    const Kind& kind = *kinds_[stage];
    const std::vector<double>& next = to_end_[stage + 1];
    const size_t row = input * next.size();
    int output = 0, variant = 0;
    while (kind.costs[row + output] + next[output] > to_end_[stage][input]) ++output;
    while (kind.variants[variant].costs()[row + output] > kind.costs[row + output]) ++variant;
    const auto [first, is_new] = first_stage_with.try_emplace({&kind, input, output}, stage);
    choices.push_back(is_new ? Best(stage, variant, input, output) : choices[first->second]);
    input = output;
  }
  return choices;
}

Choice PricedProblem::Best(int stage, int variant, int input, int output) const {
  return MakeChoice(SubproblemOf(stage), variant,
                    kinds_[stage]->variants[variant].Best(input, output));
}

std::vector<Choice> PricedProblem::TakeBest(int stage, int input, int output) {
  std::vector<Choice> choices;
  if (!kinds_[stage]->taken.emplace(input, output).second) return choices;
  for (int variant = 0; variant < kinds_[stage]->variants.size(); ++variant)
    choices.push_back(Best(stage, variant, input, output));
  return choices;
}

bool PricedProblem::Enumerate(int stage, double slack,
                              absl::FunctionRef<bool(Choice)> visit) const {
  std::vector<double> from_start = {0.0};
  for (int before = 0; before < stage; ++before)
    from_start = Through(from_start, kinds_[before]->costs);
  const double limit = to_end_[0][0] + slack;
  const std::vector<Elimination::Result>& variants = kinds_[stage]->variants;
  for (int variant = 0; variant < variants.size(); ++variant) {
    const auto visit_values = [&](const Assignment& values) {
      return visit(MakeChoice(SubproblemOf(stage), variant, values));
    };
    auto cost = variants[variant].costs().begin();
    for (int input = 0; input < from_start.size(); ++input) {
      for (int output = 0; output < to_end_[stage + 1].size(); ++output) {
        const double left = limit - from_start[input] - *cost++ - to_end_[stage + 1][output];
        if (left >= 0 && !variants[variant].Enumerate(input, output, left, visit_values)) {
          return false;
        }
      }
    }
  }
  return true;
}

}  // namespace meshplan

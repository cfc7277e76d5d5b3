#include "server/solve/search/residual.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

namespace meshplan::strategies {
namespace {

using Domains = std::vector<std::vector<int>>;

// Keeps the values whose own entry and least entry in each link add up to at most `slack`.
Domains Promising(const Model& model, const Residual& residual, double slack) {
  Domains domains;
  for (const Model::Choice& choice : model.variables) {
    std::vector<int>& values = domains.emplace_back(choice.size());
    std::iota(values.begin(), values.end(), 0);
  }
  constexpr int kRounds = 3;
  for (int round = 0; round < kRounds; ++round) {
    for (Variable v = 0; v < model.size(); ++v) {
      std::erase_if(domains[v], [&](int own) {
        double sum = residual.variables[v][own];
        for (const Arc& arc : model.variables[v].arcs) {
          if (sum > slack) break;
          float least = std::numeric_limits<float>::infinity();
          for (int theirs : domains[arc.other]) {
            least = std::min(least, residual.links[arc.link][arc.Index(own, theirs)]);
          }
          sum += least;
        }
        return sum > slack;
      });
    }
  }
  return domains;
}

}  // namespace

Residual::Outcome Residual::Eliminate(const Model& model, double to_beat) const {
  constexpr int64_t kMaxTableSize = 1 << 14, kMaxEntries = 1 << 25;
  constexpr Variable kFirst = kOutput + 1;
  // The most that floats can gain in a sum of one entry from each table.
  const double rounding =
      1 + std::numeric_limits<float>::epsilon() * (2.0 * links.size() + 2.0 * variables.size() + 4);
  const Domains domains = Promising(model, *this, (to_beat - bound) * rounding);
  if (std::ranges::any_of(domains, &std::vector<int>::empty)) return {.bound = to_beat};

  // A variable with one value is left out of all scopes, so that it joins no others.
  CostGraph graph{.domains = {1, 1}};
  std::vector<Table> tables;
  const auto add = [&](std::initializer_list<Variable> scope) -> Table& {
    graph.scopes.emplace_back();
    for (Variable v : scope) {
      if (domains[v].size() > 1) graph.scopes.back().push_back(kFirst + v);
    }
    return tables.emplace_back();
  };
  for (Variable v = 0; v < model.size(); ++v) {
    graph.domains.push_back(static_cast<int>(domains[v].size()));
    for (Table& table = add({v}); int value : domains[v]) table.push_back(variables[v][value]);
  }
  for (int link = 0; link < links.size(); ++link) {
    const auto& [row, column, matrix] = model.links[link];
    for (Table& table = add({row, column}); int i : domains[row]) {
      for (int j : domains[column]) table.push_back(links[link][i * matrix->columns + j]);
    }
  }

  const Elimination elimination(std::move(graph),
                                std::min(kMaxTableSize, kMaxEntries / model.size()));
  const Elimination::Result result = elimination.Solve(std::move(tables));
  const Assignment best = result.Best(0, 0);
  Assignment values(model.size());
  for (Variable v = 0; v < model.size(); ++v) values[v] = domains[v][best[kFirst + v]];
  return {std::min(to_beat, bound + result.bounds()[0] / rounding), std::move(values)};
}

}  // namespace meshplan::strategies

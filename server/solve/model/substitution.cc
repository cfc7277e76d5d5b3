#include "server/solve/model/substitution.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

namespace meshplan::strategies {
namespace {

using Source = Substitution::Source;

void AddCapped(double& cost, double more) { cost = std::min(kCeiling, cost + more); }

// Adds `cost(value)` to each value of a variable, or to the fixed cost if there is none.
template <typename Cost>
void AddCosts(Model& model, Variable variable, Cost cost) {
  if (variable == Substitution::kNone) return AddCapped(model.fixed_cost, cost(0));
  for (int value = 0; double& sum : model.variables[variable].costs) AddCapped(sum, cost(value++));
}

// A matrix that is a sum of a column and a row ties nothing together.
bool IsSeparable(const std::vector<double>& costs, size_t columns) {
  for (size_t row = columns; row < costs.size(); row += columns) {
    for (size_t j = 1; j < columns; ++j) {
      if (costs[row + j] - costs[row] != costs[j] - costs[0]) return false;
    }
  }
  return true;
}

void AddMatrix(Variable row, Variable column, const std::vector<double>& costs, MatrixPool& pool,
               Model& model) {
  const size_t columns = model.variables[column].size();
  if (!IsSeparable(costs, columns)) {
    return model.AddLink(row, column, pool.Get(model.variables[row].size(), costs));
  }
  const size_t least = std::ranges::min_element(costs) - costs.begin();
  const size_t j0 = least % columns, first = least - j0;
  AddCosts(model, row, [&](int i) { return costs[i * columns + j0]; });
  AddCosts(model, column, [&](int j) { return costs[first + j] - costs[least]; });
}

void SubstituteLinks(const Model& model, const std::vector<Source>& sources, Model& result) {
  struct Part {
    std::pair<Variable, Variable> ends;
    const Source *row, *column;
    Arc arc;
  };
  std::vector<Part> parts;
  for (const Model::Link& link : model.links) {
    const Source *row = &sources[link.row], *column = &sources[link.column];
    const Arc arc{.is_row = row->variable <= column->variable, .matrix = link.matrix.get()};
    if (!arc.is_row) std::swap(row, column);
    const bool is_fixed = row->variable == Substitution::kNone;
    if (is_fixed || row->variable == column->variable) {
      AddCosts(result, column->variable, [&](int value) {
        return arc.Cost(row->values[is_fixed ? 0 : value], column->values[value]);
      });
    } else {
      parts.push_back({{row->variable, column->variable}, row, column, arc});
    }
  }
  std::ranges::sort(parts, {}, &Part::ends);

  MatrixPool pool;
  std::vector<double> costs;
  for (auto part = parts.begin(); part != parts.end();) {
    const auto ends = part->ends;
    costs.assign(part->row->values.size() * part->column->values.size(), 0);
    for (; part != parts.end() && part->ends == ends; ++part) {
      double* cost = costs.data();
      for (int i : part->row->values) {
        for (int j : part->column->values) AddCapped(*cost++, part->arc.Cost(i, j));
      }
    }
    AddMatrix(ends.first, ends.second, costs, pool, result);
  }
}

// What every value uses is taken from the room instead.
void SubstituteLoads(const Model& model, const std::vector<Source>& sources, Model& result) {
  Tally taken(model.room.size());
  for (Variable v = 0; v < model.size(); ++v) {
    for (const auto& [span, usages] : model.variables[v].loads) {
      Load load{span};
      load.usages.reserve(sources[v].values.size());
      for (int value : sources[v].values) load.usages.push_back(usages[value]);
      const auto [least, most] = std::ranges::minmax(load.usages);
      taken.Add(span, least);
      if (least == most) continue;
      for (double& usage : load.usages) usage -= least;
      result.variables[sources[v].variable].loads.push_back(std::move(load));
    }
  }
  result.room = model.room;
  std::ranges::transform(result.room, std::move(taken).ByMoment(), result.room.begin(),
                         std::minus());
}

}  // namespace

Substitution Substitution::Identity(const Model& model) {
  Substitution identity{.variables = model.size()};
  for (Variable v = 0; v < model.size(); ++v) {
    Source& source = identity.sources.emplace_back(v, std::vector<int>(model.variables[v].size()));
    std::iota(source.values.begin(), source.values.end(), 0);
  }
  return identity;
}

Model Substitution::Apply(const Model& model) const {
  Model result{.fixed_cost = model.fixed_cost};
  result.variables.resize(variables);
  for (Variable v = 0; v < model.size(); ++v) {
    const Source& source = sources[v];
    if (source.variable != kNone) {
      result.variables[source.variable].costs.resize(source.values.size());
    }
    AddCosts(result, source.variable,
             [&](int value) { return model.variables[v].costs[source.values[value]]; });
  }
  SubstituteLinks(model, sources, result);
  SubstituteLoads(model, sources, result);
  return result;
}

Assignment Substitution::Expand(const Assignment& values) const {
  Assignment expanded;
  expanded.reserve(sources.size());
  for (const Source& source : sources) {
    expanded.push_back(source.values[source.variable == kNone ? 0 : values[source.variable]]);
  }
  return expanded;
}

void Substitution::Append(const Substitution& next) {
  for (Source& source : sources) {
    if (source.variable == kNone) continue;
    Source composed = next.sources[source.variable];
    for (int& value : composed.values) value = source.values[value];
    source = std::move(composed);
  }
  variables = next.variables;
}

}  // namespace meshplan::strategies

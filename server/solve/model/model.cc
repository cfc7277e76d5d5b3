#include "server/solve/model/model.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>

#include "absl/hash/hash.h"

namespace meshplan::strategies {
namespace {

// How far each number is above the least, in units that are rounded down.
std::vector<double> AboveLeast(const std::vector<int64_t>& numbers, Total unit) {
  const uint64_t least = std::ranges::min(numbers), divisor = static_cast<uint64_t>(unit);
  std::vector<double> result(numbers.size());
  std::ranges::transform(numbers, result.begin(), [&](uint64_t number) {
    const uint64_t above = number - least;
    return std::min(kCeiling, static_cast<double>(divisor == 1 ? above : above / divisor));
  });
  return result;
}

Total UnitFor(Total largest) { return largest / static_cast<int64_t>(kCeiling) + 1; }

void AddMemory(const Problem& problem, Model& model) {
  const Timeline timeline(problem);
  Total range = 0;
  for (const Node& node : problem.nodes) {
    range += std::ranges::max(node.usages) - std::ranges::min(node.usages);
  }
  const Total unit = UnitFor(range);
  for (Total room : timeline.room) model.room.push_back(static_cast<double>(room / unit));
  for (Variable v = 0; v < model.size(); ++v) {
    if (timeline.spans[v].empty()) continue;
    model.variables[v].loads = {{timeline.spans[v], AboveLeast(problem.nodes[v].usages, unit)}};
  }
}

}  // namespace

std::shared_ptr<const Matrix> MatrixPool::Get(int rows, const std::vector<double>& costs) {
  const std::string_view bytes(reinterpret_cast<const char*>(costs.data()),
                               costs.size() * sizeof(double));
  auto& known = by_hash_[absl::HashOf(rows, bytes)];
  for (const auto& matrix : known) {
    if (matrix->rows == rows && matrix->costs == costs) return matrix;
  }
  const size_t columns = costs.size() / rows;
  Matrix matrix{.rows = rows,
                .columns = static_cast<int>(columns),
                .costs = costs,
                .has_ceiling = std::ranges::max(costs) >= kCeiling,
                .rounded = Table(costs.begin(), costs.end()),
                .transposed = Table(costs.size())};
  for (size_t i = 0; i < rows; ++i) {
    for (size_t j = 0; j < columns; ++j) matrix.transposed[j * rows + i] = costs[i * columns + j];
  }
  return known.emplace_back(std::make_shared<const Matrix>(std::move(matrix)));
}

void Model::Choice::Charge(const Prices& prices, std::vector<double>& charges) const {
  for (const auto& [span, usages] : loads) {
    const double price = prices.Of(span);
    if (price == 0) continue;
    for (int value = 0; value < usages.size(); ++value) charges[value] += price * usages[value];
  }
}

void Model::AddLink(Variable row, Variable column, std::shared_ptr<const Matrix> matrix) {
  const int link = static_cast<int>(links.size());
  variables[row].arcs.push_back({column, link, true, matrix.get()});
  variables[column].arcs.push_back({row, link, false, matrix.get()});
  links.push_back({row, column, std::move(matrix)});
}

double Model::CostOf(const Assignment& values) const {
  double cost = fixed_cost;
  for (Variable v = 0; v < size(); ++v) cost += variables[v].costs[values[v]];
  for (const auto& [row, column, matrix] : links) {
    cost += matrix->costs[values[row] * matrix->columns + values[column]];
  }
  return cost;
}

std::vector<double> Model::Excess(const Assignment& values) const {
  Tally usage(room.size());
  for (Variable v = 0; v < size(); ++v) {
    for (const auto& [span, usages] : variables[v].loads) usage.Add(span, usages[values[v]]);
  }
  std::vector<double> excess = std::move(usage).ByMoment();
  std::ranges::transform(excess, room, excess.begin(), std::minus());
  return excess;
}

// The first price is what a typical variable would pay to keep its memory. Above the ceiling a unit
// of memory outweighs any cost, and the search's floats would overflow.
Prices Model::FirstPrices() const {
  double log_sum = 0, weight = 0;
  for (const Choice& choice : variables) {
    if (choice.loads.empty()) continue;
    double usage = 0, cost = std::ranges::max(choice.costs);
    for (const Load& load : choice.loads) usage += std::ranges::max(load.usages);
    for (const Arc& arc : choice.arcs) cost += std::ranges::max(arc.matrix->costs);
    if (usage == 0 || cost >= kCeiling) continue;
    log_sum += usage * std::log((cost + 1) / usage);
    weight += usage;
  }
  return Prices(weight > 0 ? std::exp(log_sum / weight) : 1, kCeiling);
}

ScaledModel::ScaledModel(const Problem& problem, std::optional<Total> known_cost) {
  std::vector<int64_t> least(problem.tables.size());
  std::ranges::transform(problem.tables, least.begin(), std::ranges::min);
  for (const Node& node : problem.nodes) offset += std::ranges::min(node.costs);
  for (const Edge& edge : problem.edges) offset += least[edge.table];
  if (known_cost) unit = UnitFor(*known_cost - offset);

  for (const Node& node : problem.nodes) model.variables.push_back({AboveLeast(node.costs, unit)});
  MatrixPool pool;
  absl::flat_hash_map<std::pair<int, int>, std::shared_ptr<const Matrix>> matrices;
  for (const auto& [from, to, table] : problem.edges) {
    const int rows = model.variables[from].size();
    auto& matrix = matrices[{table, rows}];
    if (!matrix) matrix = pool.Get(rows, AboveLeast(problem.tables[table], unit));
    if (from != to) {
      model.AddLink(from, to, matrix);
      continue;
    }
    for (int value = 0; double& cost : model.variables[from].costs) {
      cost = std::min(kCeiling, cost + matrix->costs[size_t{1} * value++ * (rows + 1)]);
    }
  }
  AddMemory(problem, model);
}

}  // namespace meshplan::strategies

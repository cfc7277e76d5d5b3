#include "server/solve/search/neighborhood.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <tuple>
#include <utility>

namespace meshplan::strategies {
namespace {

constexpr Variable kFirstFree = kOutput + 1;  // In the elimination, which has no input or output.

// Grows from random seeds, each time by a random neighbour.
std::vector<Variable> GrowRegion(const Model& model, const Neighborhood::Shape& shape,
                                 Random& random) {
  std::vector<Variable> region, frontier;
  std::vector<bool> is_reached(model.size());
  const auto reach = [&](Variable v) {
    if (!is_reached[v]) frontier.push_back(v);
    is_reached[v] = true;
  };
  for (int seed = 0; seed < shape.seeds; ++seed) reach(random() % model.size());
  while (region.size() < std::min(shape.variables, model.size())) {
    for (Variable v = random() % model.size(); frontier.empty(); v = (v + 1) % model.size())
      reach(v);
    std::swap(frontier[random() % frontier.size()], frontier.back());
    const Variable v = region.emplace_back(frontier.back());
    frontier.pop_back();
    // A hub would scatter the region over the whole graph.
    constexpr size_t kMaxBranches = 12;
    const std::vector<Arc>& arcs = model.variables[v].arcs;
    for (const Arc& arc : arcs) {
      if (arcs.size() <= kMaxBranches || random() % arcs.size() < kMaxBranches) reach(arc.other);
    }
  }
  return region;
}

// Orders a region for elimination, the least work first, and cuts domains where even that is too
// much. A variable that is left with one value drops out of the graph and of the order.
class Narrowing {
 public:
  Narrowing(const Model& model, const std::vector<Variable>& region)
      : sizes_(model.size(), 1), neighbours_(model.size()), ranks_(model.size()) {
    for (Variable v : region) sizes_[v] = model.variables[v].size();
    for (Variable v : region) {
      for (const Arc& arc : model.variables[v].arcs) {
        if (sizes_[arc.other] > 1) neighbours_[v].push_back(arc.other);
      }
      std::ranges::sort(neighbours_[v]);
      Enqueue(v);
    }
  }

  std::vector<Variable> Order(const Neighborhood::Shape& shape, Random& random) {
    std::vector<Variable> order;
    while (!queue_.empty()) {
      const auto [rank, v] = queue_.top();
      queue_.pop();
      if (rank != ranks_[v]) continue;
      while (sizes_[v] > 1 && Work(v) > Allowance(v, shape)) Cut(ChooseToCut(v, random), shape);
      if (sizes_[v] == 1) continue;
      order.push_back(v);
      Remove(v, /*connect=*/true);
    }
    return order;
  }

  int size(Variable v) const { return sizes_[v]; }

 private:
  static constexpr double kGone = -1, kMaxWork = 1e15;

  // Up to two neighbours are one matrix product, which is many times as fast as the general case.
  double Allowance(Variable v, const Neighborhood::Shape& shape) const {
    return shape.max_work * (neighbours_[v].size() <= 2 ? 64 : 1);
  }

  double Work(Variable v) const {
    double work = sizes_[v];
    for (Variable n : neighbours_[v]) {
      work *= sizes_[n];
      if (work > kMaxWork) return kMaxWork;
    }
    return work;
  }

  void Enqueue(Variable v) {
    const double rank = neighbours_[v].size() <= 2 ? neighbours_[v].size() : Work(v) / sizes_[v];
    if (std::exchange(ranks_[v], rank + 1) != rank + 1) queue_.emplace(rank + 1, v);
  }

  // Those with many neighbours and values are the likeliest, since cutting them helps most.
  Variable ChooseToCut(Variable v, Random& random) const {
    if (neighbours_[v].empty()) return v;
    std::exponential_distribution<double> noise;
    Variable chosen = v;
    double most = 0;
    for (Variable n : neighbours_[v]) {
      const double score = noise(random) * neighbours_[n].size() * sizes_[n];
      if (score >= most) std::tie(most, chosen) = std::pair(score, n);
    }
    return chosen;
  }

  void Cut(Variable v, const Neighborhood::Shape& shape) {
    sizes_[v] = std::max(1, static_cast<int>(sizes_[v] * shape.kept_share));
    if (sizes_[v] == 1) return Remove(v, /*connect=*/false);
    for (Variable n : neighbours_[v]) Enqueue(n);
  }

  void Remove(Variable v, bool connect) {
    ranks_[v] = kGone;
    const std::vector<Variable> around = std::exchange(neighbours_[v], {});
    for (Variable n : around) {
      std::vector<Variable>& theirs = neighbours_[n];
      theirs.erase(std::ranges::lower_bound(theirs, v));
      for (size_t i = 0; connect && i < around.size(); ++i) {
        const auto place = std::ranges::lower_bound(theirs, around[i]);
        if (around[i] != n && (place == theirs.end() || *place != around[i])) {
          theirs.insert(place, around[i]);
        }
      }
      Enqueue(n);
    }
  }

  using Entry = std::pair<double, Variable>;

  std::vector<int> sizes_;
  std::vector<std::vector<Variable>> neighbours_;  // Each in order.
  std::vector<double> ranks_;                      // An entry with another rank is stale.
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> queue_;
};

}  // namespace

Neighborhood::Neighborhood(const Model& model, Assignment center, const Shape& shape,
                           absl::FunctionRef<std::vector<int>(Variable)> ranked, Random& random)
    : model_(model), center_(std::move(center)) {
  Narrowing narrowing(model, GrowRegion(model, shape, random));
  std::vector<Variable> order;
  for (Variable v : narrowing.Order(shape, random)) {
    order.push_back(kFirstFree + static_cast<int>(free_.size()));
    free_.emplace_back(v, ranked(v)).values.resize(narrowing.size(v));
  }
  Tabulate(order);
}

// Costs are relative to the center's, which keeps their sums small enough for floats.
void Neighborhood::Tabulate(const std::vector<Variable>& order) {
  CostGraph graph{.domains = {1, 1}};
  std::vector<int> places(model_.size(), -1);
  for (int i = 0; i < free_.size(); ++i) {
    places[free_[i].variable] = i;
    graph.domains.push_back(static_cast<int>(free_[i].values.size()));
    graph.scopes.push_back({kFirstFree + i});
  }
  tables_.resize(free_.size());
  for (int i = 0; i < free_.size(); ++i) {
    const auto& [v, values] = free_[i];
    const Model::Choice& choice = model_.variables[v];
    for (int value : values) tables_[i].push_back(choice.costs[value] - choice.costs[center_[v]]);
    for (const Arc& arc : choice.arcs) {
      const int place = places[arc.other], fixed = center_[arc.other];
      const double present = arc.Cost(center_[v], fixed);
      if (place < 0) {
        for (int j = 0; int value : values) tables_[i][j++] += arc.Cost(value, fixed) - present;
      } else if (place < i) {
        graph.scopes.push_back({kFirstFree + i, kFirstFree + place});
        float* entry = tables_.emplace_back(values.size() * free_[place].values.size()).data();
        for (int own : values) {
          for (int theirs : free_[place].values) *entry++ = arc.Cost(own, theirs) - present;
        }
      }
    }
  }
  elimination_.emplace(std::move(graph), order);
}

Assignment Neighborhood::Best(const Prices& prices) const {
  std::vector<Table> tables = tables_;
  std::vector<double> charges;
  for (int i = 0; i < free_.size(); ++i) {
    const auto& [v, values] = free_[i];
    charges.assign(model_.variables[v].size(), 0);
    model_.variables[v].Charge(prices, charges);
    for (int j = 0; int value : values) tables[i][j++] += charges[value] - charges[center_[v]];
  }
  const Assignment best = elimination_->Solve(std::move(tables)).Best(0, 0);
  Assignment result = center_;
  for (int i = 0; i < free_.size(); ++i) {
    result[free_[i].variable] = free_[i].values[best[kFirstFree + i]];
  }
  return result;
}

}  // namespace meshplan::strategies

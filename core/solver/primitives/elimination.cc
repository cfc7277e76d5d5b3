#include "core/solver/primitives/elimination.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <limits>
#include <ranges>
#include <set>
#include <tuple>
#include <type_traits>
#include <utility>

#include "absl/algorithm/container.h"
#include "core/solver/primitives/min_plus.h"

namespace meshplan {
namespace {

using Strides = absl::InlinedVector<int64_t, 4>;

// How far a table over `scope` moves for one step of `variable`: 0 if it does not depend on it.
int64_t Stride(const CostGraph& graph, const Scope& scope, Variable variable) {
  int64_t stride = 1;
  for (auto v = scope.rbegin(); v != scope.rend(); stride *= graph.domains[*v++]) {
    if (*v == variable) return stride;
  }
  return 0;
}

// Calls `visit(i, j)` for each entry i of a table over `outer`, and the entry j that it has in a
// table over `other`. There, variables that `outer` lacks count as 0.
template <typename Visit>
void ForEachEntry(const CostGraph& graph, const Scope& outer, const Scope& other, Visit visit) {
  if (outer.empty()) return visit(0, 0);
  Strides strides, counters(outer.size());
  for (Variable v : outer) strides.push_back(Stride(graph, other, v));
  const int64_t size = graph.TableSize(outer), run = graph.domains[outer.back()];
  const auto walk = [&](auto step) {
    for (int64_t i = 0, j = 0; i < size; i += run) {
      for (int64_t x = 0; x < run; ++x) visit(i + x, j + x * step);
      for (int d = static_cast<int>(outer.size()) - 2; d >= 0; --d) {
        j += strides[d];
        if (++counters[d] < graph.domains[outer[d]]) break;
        j -= strides[d] * std::exchange(counters[d], 0);
      }
    }
  };
  // The compiler vectorizes a step that it knows.
  if (strides.back() == 0) return walk(std::integral_constant<int, 0>());
  if (strides.back() == 1) return walk(std::integral_constant<int, 1>());
  walk(strides.back());
}

// A variable order that keeps tables small: always the variable whose product is the least work.
// Variables that must be fixed go to `fixed`, and are not part of the order.
std::vector<Variable> Order(const CostGraph& graph, int64_t max_table_size,
                            std::vector<Variable>& fixed) {
  std::vector<std::set<Variable>> neighbours(graph.domains.size());
  const auto connect = [&](const auto& clique) {
    for (Variable a : clique) {
      for (Variable b : clique) {
        if (a != b) neighbours[a].insert(b);
      }
    }
  };
  for (const Scope& scope : graph.scopes) connect(scope);

  // Variables with two neighbours come first, since they never make the graph denser.
  using Rank = std::tuple<bool, double, Variable>;
  const auto rank = [&](Variable v) {
    double size = 1;
    for (Variable n : neighbours[v]) size *= graph.domains[n];
    return Rank{neighbours[v].size() > 2, size, v};
  };
  std::set<Rank> queue;
  for (Variable v = kOutput + 1; v < graph.domains.size(); ++v) queue.insert(rank(v));

  std::vector<Variable> order;
  while (!queue.empty()) {
    auto [is_wide, size, next] = *queue.begin();
    const bool fix = is_wide && size > max_table_size;
    if (fix) {
      next = std::get<Variable>(*std::ranges::max_element(
          queue, {}, [&](const Rank& r) { return neighbours[std::get<Variable>(r)].size(); }));
    }
    (fix ? fixed : order).push_back(next);
    queue.erase(rank(next));
    for (Variable n : neighbours[next]) {
      queue.erase(rank(n));
      neighbours[n].erase(next);
    }
    if (!fix) connect(neighbours[next]);
    for (Variable n : neighbours[next]) {
      if (n > kOutput) queue.insert(rank(n));
    }
  }
  return order;
}

int ArgMin(const Table& table) { return std::ranges::min_element(table) - table.begin(); }

}  // namespace

int64_t CostGraph::Index(const Scope& scope, const Assignment& assignment) const {
  int64_t index = 0;
  for (Variable v : scope) index = index * domains[v] + assignment[v];
  return index;
}

int64_t CostGraph::TableSize(const Scope& scope) const {
  int64_t size = 1;
  for (Variable v : scope) size *= domains[v];
  return size;
}

Elimination::Elimination(CostGraph graph, int64_t max_table_size)
    : graph_(std::move(graph)), scopes_(graph_.scopes) {
  const std::vector<Variable> order = Order(graph_, max_table_size, fixed_);
  for (int table = 0; table < scopes_.size(); ++table) {
    const auto is_fixed = [&](Variable v) { return absl::c_linear_search(fixed_, v); };
    if (absl::erase_if(scopes_[table], is_fixed) > 0) with_fixed_.push_back(table);
  }
  AddSteps(order);
}

Elimination::Elimination(CostGraph graph, const std::vector<Variable>& order)
    : graph_(std::move(graph)), scopes_(graph_.scopes) {
  AddSteps(order);
}

void Elimination::AddSteps(const std::vector<Variable>& order) {
  // A table waits in the bucket of its first variable. The last bucket is for those that have none.
  const int steps = static_cast<int>(order.size());
  std::vector<int> position(graph_.domains.size(), steps);
  for (int i = 0; i < steps; ++i) position[order[i]] = i;
  std::vector<std::vector<int>> buckets(steps + 1);
  const auto file = [&](int table) {
    int first = steps;
    for (Variable v : scopes_[table]) first = std::min(first, position[v]);
    buckets[first].push_back(table);
  };
  for (int table = 0; table < scopes_.size(); ++table) file(table);
  std::vector<bool> follows_fixed(scopes_.size());  // By table.
  for (int table : with_fixed_) follows_fixed[table] = true;
  for (int step = 0; step < steps; ++step) {
    AddStep(order[step], buckets[step]);
    steps_.back().follows_fixed =
        absl::c_any_of(buckets[step], [&](int table) { return follows_fixed[table]; });
    follows_fixed.push_back(steps_.back().follows_fixed);
    file(static_cast<int>(scopes_.size()) - 1);
  }
  remaining_ = std::move(buckets[steps]);
}

void Elimination::AddStep(Variable variable, const std::vector<int>& bucket) {
  Step step{.variable = variable};
  // The column is a variable of a narrowest edge, so that few others must go with it as the batch.
  const Scope* narrowest = nullptr;
  for (int table : bucket) {
    const Scope& scope = scopes_[table];
    if (scope.size() > 1 && (!narrowest || scope.size() <= narrowest->size())) narrowest = &scope;
  }
  Scope batch, rows, column;
  if (narrowest) column = {narrowest->back() == variable ? narrowest->front() : narrowest->back()};
  for (int table : bucket) {
    const bool has_column = !column.empty() && absl::c_linear_search(scopes_[table], column[0]);
    (has_column ? step.right : step.left).push_back(table);
  }
  std::set<Variable> placed(column.begin(), column.end());
  placed.insert(variable);
  for (auto [tables, scope] : {std::pair{&step.right, &batch}, std::pair{&step.left, &rows}}) {
    for (int table : *tables) {
      for (Variable v : scopes_[table]) {
        if (placed.insert(v).second) scope->push_back(v);
      }
    }
  }
  const auto join = [](Scope a, const Scope& b, const Scope& c) {
    a.insert(a.end(), b.begin(), b.end());
    a.insert(a.end(), c.begin(), c.end());
    return a;
  };
  step.left_scope = join(batch, rows, {variable});
  step.right_scope = join(batch, {variable}, column);
  step.batch = graph_.TableSize(batch);
  step.rows = graph_.TableSize(rows);
  step.columns = graph_.TableSize(column);
  // A table over the variable alone may go to either side, so it goes to the smaller.
  if (step.columns < step.rows) {
    const auto is_edge = [&](int table) { return scopes_[table].size() > 1; };
    absl::c_remove_copy_if(step.left, std::back_inserter(step.right), is_edge);
    std::erase_if(step.left, std::not_fn(is_edge));
  }
  steps_.push_back(std::move(step));
  scopes_.push_back(join(batch, rows, column));
}

// The sum of some tables as one over `scope`. It lies in `room`, unless it is one of them.
const float* Elimination::Sum(const std::vector<Table>& tables, const std::vector<int>& terms,
                              const Scope& scope, Table& room) const {
  if (terms.size() == 1 && scopes_[terms[0]] == scope) return tables[terms[0]].data();
  room.assign(graph_.TableSize(scope), 0);
  for (int term : terms) {
    float* __restrict to = room.data();
    const float* __restrict from = tables[term].data();
    ForEachEntry(graph_, scope, scopes_[term], [=](int64_t i, int64_t j) { to[i] += from[j]; });
  }
  return room.data();
}

// Gives `tables` that of each step, and returns the matrix over input and output. If they are there
// from an earlier run, only the fixed variables have changed.
Table Elimination::Run(std::vector<Table>& tables) const {
  const bool is_first = tables.size() < scopes_.size();
  tables.resize(scopes_.size());
  Table left_room, right_room;
  for (size_t index = graph_.scopes.size(); const Step& step : steps_) {
    Table& product = tables[index++];
    if (!is_first && !step.follows_fixed) continue;
    const float* left = Sum(tables, step.left, step.left_scope, left_room);
    const float* right = Sum(tables, step.right, step.right_scope, right_room);
    const int64_t m = step.rows, k = graph_.domains[step.variable], n = step.columns;
    product.resize(step.batch * m * n);
    for (int64_t b = 0; b < step.batch; ++b) {
      MinPlus(&left[b * m * k], &right[b * k * n], m, k, n, &product[b * m * n]);
    }
  }
  const float* matrix = Sum(tables, remaining_, {kInput, kOutput}, left_room);
  return {matrix, matrix + graph_.TableSize({kInput, kOutput})};
}

// Gives each fixed variable the value that suits the rest of `assignment` best.
Assignment Elimination::ChooseFixed(const std::map<int, Table>& whole,
                                    Assignment assignment) const {
  for (Variable variable : fixed_) {
    Table costs(graph_.domains[variable]);
    for (const auto& [t, table] : whole) {
      if (!absl::c_linear_search(graph_.scopes[t], variable)) continue;
      for (int value = 0; value < costs.size(); ++value) {
        assignment[variable] = value;
        costs[value] += table[graph_.Index(graph_.scopes[t], assignment)];
      }
    }
    assignment[variable] = ArgMin(costs);
  }
  return assignment;
}

Elimination::Result Elimination::Solve(std::vector<Table> tables) const {
  Result result;
  result.elimination_ = this;
  result.start_.resize(graph_.domains.size());
  result.tables_ = std::move(tables);

  // The bound lets a fixed variable take another value in each of its tables.
  std::map<int, Table> whole;
  for (int t : with_fixed_) {
    Table& relaxed = result.tables_[t];
    const Table& table = whole[t] = std::exchange(
        relaxed, Table(graph_.TableSize(scopes_[t]), std::numeric_limits<float>::infinity()));
    ForEachEntry(graph_, graph_.scopes[t], scopes_[t],
                 [&](int64_t i, int64_t j) { relaxed[j] = std::min(relaxed[j], table[i]); });
  }
  result.bounds_ = result.costs_ = Run(result.tables_);
  if (exact()) return result;

  const int best = ArgMin(result.bounds_), outputs = graph_.domains[kOutput];
  const Assignment guess = ChooseFixed(whole, result.Best(best / outputs, best % outputs));
  for (Variable v : fixed_) result.start_[v] = guess[v];
  for (const auto& [t, table] : whole) {
    const float* slice = &table[graph_.Index(graph_.scopes[t], result.start_)];
    Table& fixed = result.tables_[t];
    ForEachEntry(graph_, scopes_[t], graph_.scopes[t],
                 [&](int64_t i, int64_t j) { fixed[i] = slice[j]; });
  }
  result.costs_ = Run(result.tables_);
  return result;
}

Table Elimination::Result::Options(const Step& step, Assignment& assignment) const {
  const CostGraph& graph = elimination_->graph_;
  Table costs(graph.domains[step.variable]);
  assignment[step.variable] = 0;
  for (const auto* side : {&step.left, &step.right}) {
    for (int table : *side) {
      const Scope& scope = elimination_->scopes_[table];
      const float* first = &tables_[table][graph.Index(scope, assignment)];
      const int64_t stride = Stride(graph, scope, step.variable);
      for (int value = 0; value < costs.size(); ++value) costs[value] += first[value * stride];
    }
  }
  return costs;
}

Assignment Elimination::Result::Best(int input, int output) const {
  Assignment assignment = start_;
  assignment[kInput] = input;
  assignment[kOutput] = output;
  for (const auto& step : std::views::reverse(elimination_->steps_)) {
    assignment[step.variable] = ArgMin(Options(step, assignment));
  }
  return assignment;
}

bool Elimination::Result::Enumerate(int input, int output, double slack,
                                    absl::FunctionRef<bool(const Assignment&)> visit) const {
  Assignment assignment = Best(input, output);
  return Enumerate(static_cast<int>(elimination_->steps_.size()), slack, assignment, visit);
}

// The tables hold the exact cost of finishing, so no branch of this search is a dead end.
bool Elimination::Result::Enumerate(int steps, double slack, Assignment& assignment,
                                    absl::FunctionRef<bool(const Assignment&)> visit) const {
  if (steps == 0) return visit(assignment);
  const Step& step = elimination_->steps_[steps - 1];
  const Table costs = Options(step, assignment);
  const float least = std::ranges::min(costs);
  for (int value = 0; value < costs.size(); ++value) {
    const double left = slack - (costs[value] - least);
    assignment[step.variable] = value;
    if (left >= 0 && !Enumerate(steps - 1, left, assignment, visit)) return false;
  }
  return true;
}

}  // namespace meshplan

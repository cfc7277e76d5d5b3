#include "core/solver/primitives/elimination.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <set>
#include <tuple>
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
  const int64_t step = strides.back();
  for (int64_t i = 0, j = 0; i < size; i += run) {
    for (int64_t x = 0; x < run; ++x) visit(i + x, j + x * step);
    for (int d = static_cast<int>(outer.size()) - 2; d >= 0; --d) {
      j += strides[d];
      if (++counters[d] < graph.domains[outer[d]]) break;
      j -= strides[d] * std::exchange(counters[d], 0);
    }
  }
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
  for (Scope& scope : scopes_) {
    absl::erase_if(scope, [&](Variable v) { return absl::c_linear_search(fixed_, v); });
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
  for (int step = 0; step < steps; ++step) {
    AddStep(order[step], buckets[step]);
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
  steps_.push_back(std::move(step));
  scopes_.push_back(join(batch, rows, column));
}

// Appends each step's table to `tables`, and returns the matrix over input and output.
Table Elimination::Run(std::vector<Table>& tables) const {
  const auto sum = [&](const std::vector<int>& terms, const Scope& scope, Table& total) {
    total.assign(graph_.TableSize(scope), 0);
    for (int term : terms) {
      float* __restrict to = total.data();
      const float* __restrict from = tables[term].data();
      ForEachEntry(graph_, scope, scopes_[term], [=](int64_t i, int64_t j) { to[i] += from[j]; });
    }
  };
  Table left, right;
  for (const Step& step : steps_) {
    sum(step.left, step.left_scope, left);
    sum(step.right, step.right_scope, right);
    const int64_t m = step.rows, k = graph_.domains[step.variable], n = step.columns;
    Table& product = tables.emplace_back(step.batch * m * n);
    for (int64_t b = 0; b < step.batch; ++b) {
      MinPlus(&left[b * m * k], &right[b * k * n], m, k, n, &product[b * m * n]);
    }
  }
  Table matrix;
  sum(remaining_, {kInput, kOutput}, matrix);
  return matrix;
}

// Gives each fixed variable the value that suits the rest of `assignment` best.
Assignment Elimination::ChooseFixed(const std::vector<Table>& tables, Assignment assignment) const {
  for (Variable variable : fixed_) {
    Table costs(graph_.domains[variable]);
    for (int t = 0; t < tables.size(); ++t) {
      if (!absl::c_linear_search(graph_.scopes[t], variable)) continue;
      for (int value = 0; value < costs.size(); ++value) {
        assignment[variable] = value;
        costs[value] += tables[t][graph_.Index(graph_.scopes[t], assignment)];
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
  if (exact()) {
    result.tables_ = std::move(tables);
    result.bounds_ = result.costs_ = Run(result.tables_);
    return result;
  }

  // The bound lets a fixed variable take another value in each of its tables.
  for (int t = 0; t < tables.size(); ++t) {
    Table& relaxed = result.tables_.emplace_back(graph_.TableSize(scopes_[t]),
                                                 std::numeric_limits<float>::infinity());
    ForEachEntry(graph_, graph_.scopes[t], scopes_[t],
                 [&](int64_t i, int64_t j) { relaxed[j] = std::min(relaxed[j], tables[t][i]); });
  }
  result.bounds_ = Run(result.tables_);
  const int best = ArgMin(result.bounds_), outputs = graph_.domains[kOutput];
  const Assignment guess = ChooseFixed(tables, result.Best(best / outputs, best % outputs));
  for (Variable v : fixed_) result.start_[v] = guess[v];

  result.tables_.resize(tables.size());
  for (int t = 0; t < tables.size(); ++t) {
    const float* slice = &tables[t][graph_.Index(graph_.scopes[t], result.start_)];
    ForEachEntry(graph_, scopes_[t], graph_.scopes[t],
                 [&](int64_t i, int64_t j) { result.tables_[t][i] = slice[j]; });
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

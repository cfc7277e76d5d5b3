// Variable elimination: the exact minimum of a sum of small tables, as in a graphical model. The
// planner's variables are choices such as a node's strategy, and the tables hold their costs.

#ifndef MESHPLAN_CORE_SOLVER_PRIMITIVES_ELIMINATION_H_
#define MESHPLAN_CORE_SOLVER_PRIMITIVES_ELIMINATION_H_

#include <cstdint>
#include <map>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"

namespace meshplan {

using Variable = int;
using Scope = absl::InlinedVector<Variable, 4>;  // Distinct variables.
using Table = std::vector<float>;     // A number for each assignment of a scope, row-major.
using Assignment = std::vector<int>;  // A value for each variable.

// Two variables that are not eliminated: the result is a matrix over them.
inline constexpr Variable kInput = 0, kOutput = 1;

// The shape of a problem: minimize a sum of tables over variables with small domains.
struct CostGraph {
  std::vector<int> domains;  // The number of values of each variable.
  std::vector<Scope> scopes;

  // Where `assignment` lies in a table over `scope`.
  int64_t Index(const Scope& scope, const Assignment& assignment) const;
  int64_t TableSize(const Scope& scope) const;
};

// Minimizes over all variables but kInput and kOutput, one variable at a time. Removing b from
//
//     a ---- b ---- c      leaves      a ---- c
//
// with the min-plus product of the two edges. A variable with more neighbours leaves a wider
// table. Where one would exceed `max_table_size`, the best-connected variables are fixed instead,
// and the result is no longer exact.
//
// The order depends only on the graph, so one Elimination serves any number of cost tables.
class Elimination {
 public:
  class Result;

  explicit Elimination(CostGraph graph, int64_t max_table_size = 1 << 17);

  // Exact, in an order of the caller's, which has every variable but kInput and kOutput.
  Elimination(CostGraph graph, const std::vector<Variable>& order);

  bool exact() const { return fixed_.empty(); }

  // `tables` has a finite table for each scope of the graph. The result refers to this object.
  Result Solve(std::vector<Table> tables) const;

 private:
  // Sums the tables that hold `variable` into (batch, rows, variable) and (batch, variable, column)
  // and multiplies them into a new table over (batch, rows, column).
  struct Step {
    Variable variable;
    std::vector<int> left, right;  // Tables.
    Scope left_scope, right_scope;
    int64_t batch, rows, columns;
    bool follows_fixed;  // Its table depends on the values of the fixed variables.
  };

  void AddSteps(const std::vector<Variable>& order);
  void AddStep(Variable variable, const std::vector<int>& bucket);
  const float* Sum(const std::vector<Table>& tables, const std::vector<int>& terms,
                   const Scope& scope, Table& room) const;
  Table Run(std::vector<Table>& tables) const;
  Assignment ChooseFixed(const std::map<int, Table>& whole, Assignment assignment) const;

  CostGraph graph_;
  std::vector<Variable> fixed_;
  std::vector<int> with_fixed_;  // The graph's tables that have one of those.
  std::vector<Scope> scopes_;    // The graph's without fixed variables, then that of each step.
  std::vector<Step> steps_;
  std::vector<int> remaining_;  // The tables that no step consumes.
};

class Elimination::Result {
 public:
  // The cost of `Best` for each pair of input and output, row-major.
  const Table& costs() const { return costs_; }

  // No assignment costs less. The same as `costs` if the elimination is exact.
  const Table& bounds() const { return bounds_; }

  Assignment Best(int input, int output) const;

  // Visits every assignment that costs at most `slack` more than `Best`, until `visit` returns
  // false. Returns whether it got to the end. The elimination must be exact.
  bool Enumerate(int input, int output, double slack,
                 absl::FunctionRef<bool(const Assignment&)> visit) const;

 private:
  friend class Elimination;

  // The cost of each value of a step's variable, given those of all later steps.
  Table Options(const Step& step, Assignment& assignment) const;
  bool Enumerate(int steps, double slack, Assignment& assignment,
                 absl::FunctionRef<bool(const Assignment&)> visit) const;

  const Elimination* elimination_ = nullptr;
  std::vector<Table> tables_;
  Assignment start_;  // Holds the values of the fixed variables.
  Table costs_, bounds_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SOLVER_PRIMITIVES_ELIMINATION_H_

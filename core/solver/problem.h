// The problem that the solver is given: a chain of stages, each with a few linked choices, to be
// made for the least time within a limit on memory. It knows no tensors. The planner makes a stage
// of each segment of the model.
//
// Times are in seconds, and memory is in bytes on one device.

#ifndef MESHPLAN_CORE_SOLVER_PROBLEM_H_
#define MESHPLAN_CORE_SOLVER_PROBLEM_H_

#include <array>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "core/solver/primitives/elimination.h"
#include "core/solver/primitives/peak_tree.h"
#include "core/solver/primitives/prices.h"

namespace meshplan {

inline constexpr double kRounding = 1e-5;  // Above the relative error of sums of floats.

// What a stage costs in time, and in memory by when it is live:
//
//                   forward        its backward       rest of backward      update
//     resident   ==============================================================
//     kept             ========================
//     working                      ============
//     gradient                                 ================================
//     update                                                                ===
struct Cost {
  double seconds = 0;
  double traffic_seconds = 0;  // Of communication that may overlap with `seconds`.
  double resident = 0, kept = 0, working = 0, gradient = 0, update = 0;

  static constexpr double Cost::* kFields[] = {
      &Cost::seconds, &Cost::traffic_seconds, &Cost::resident, &Cost::kept,
      &Cost::working, &Cost::gradient,        &Cost::update};

  void Add(const Cost& unit, double amount = 1);
  double Dot(const Cost& weights) const {
    double sum = 0;
    for (auto field : kFields) sum += this->*field * weights.*field;
    return sum;
  }
  auto operator<=>(const Cost&) const = default;
};

// A part of a cost: `unit` times the entry of a table. Many terms can share one table.
struct Term {
  int scope = 0;  // An index into CostGraph::scopes.
  std::shared_ptr<const Table> table;
  Cost unit;
};

// The choices inside one kind of stage: a variant, and a value for each variable.
struct Subproblem {
  CostGraph graph;
  std::vector<std::vector<Term>> variants;
};

// Stages that run forward in order, then backward, then an update. Each stage's kOutput variable
// is the next one's kInput. The first kInput and the last kOutput have a single value.
struct Problem {
  std::vector<Subproblem> subproblems;
  std::vector<int> stages;  // Indices into `subproblems`.
  std::set<int> uncut;      // The stages at which no run of a pipeline may begin.
};

// By subproblem.
std::vector<Elimination> Eliminations(const Problem& problem);

// What one stage does.
struct Choice {
  int variant = 0;
  Assignment values;
  Cost cost;
};

Choice MakeChoice(const Subproblem& subproblem, int variant, Assignment values);

// The moments of a step are the backwards of its stages, the last stage's first, and then the
// update. Forward never holds more than backward.
inline Moment BackwardOf(int stage, int stages) { return stages - 1 - stage; }

// When each kind of a stage's memory is live.
std::array<std::pair<double Cost::*, Span>, 5> Lifetimes(int stage, int stages);

// What a unit of each of a stage's costs counts as, in seconds.
Cost WeightsOf(int stage, int stages, double traffic_weight, const Prices& prices);

// A choice for each stage.
struct Solution {
  Solution(std::vector<Choice> choices, double traffic_weight);

  double update_bytes() const { return bytes.back(); }

  std::vector<Choice> choices;
  double seconds = 0;         // With traffic at its weight.
  std::vector<double> bytes;  // By moment.
  double peak_bytes = 0;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SOLVER_PROBLEM_H_

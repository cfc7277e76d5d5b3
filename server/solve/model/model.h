// The form of a problem that the search works on, and its scaling from the file's.

#ifndef MESHPLAN_SERVER_SOLVE_MODEL_MODEL_H_
#define MESHPLAN_SERVER_SOLVE_MODEL_MODEL_H_

#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/solver/primitives/elimination.h"
#include "core/solver/primitives/prices.h"
#include "server/solve/model/problem.h"
#include "server/solve/model/timeline.h"

namespace meshplan::strategies {

// A model's costs and usages are whole numbers up to this one, so doubles add them exactly.
// Greater costs are cut down to it, and the search keeps away from them.
inline constexpr double kCeiling = 0x1p52;

// The costs of two variables' values together.
struct Matrix {
  int rows = 0, columns = 0;
  std::vector<double> costs;  // Row-major.
  bool has_ceiling = false;
  Table rounded, transposed;  // The same for `MinPlus`.
};

// Makes matrices, and equal ones only once. Graphs of equal layers have few that differ.
class MatrixPool {
 public:
  std::shared_ptr<const Matrix> Get(int rows, const std::vector<double>& costs);

 private:
  absl::flat_hash_map<size_t, std::vector<std::shared_ptr<const Matrix>>> by_hash_;
};

// Memory that a variable holds for a span.
struct Load {
  Span span;
  std::vector<double> usages;  // By value.
};

// A link as one of its variables sees it.
struct Arc {
  size_t Index(size_t own, size_t theirs) const {
    return is_row ? own * matrix->columns + theirs : theirs * matrix->columns + own;
  }
  double Cost(int own, int theirs) const { return matrix->costs[Index(own, theirs)]; }

  Variable other = 0;
  int link = 0;
  bool is_row = false;
  const Matrix* matrix = nullptr;
};

// A problem in the form that the search works on. A variable stands for any number of nodes, and
// no cost or usage is negative.
struct Model {
  struct Choice {
    int size() const { return static_cast<int>(costs.size()); }

    // Adds what each value pays for its loads.
    void Charge(const Prices& prices, std::vector<double>& charges) const;

    std::vector<double> costs;  // By value.
    std::vector<Load> loads;
    std::vector<Arc> arcs;
  };
  struct Link {
    Variable row = 0, column = 0;  // They differ.
    std::shared_ptr<const Matrix> matrix;
  };

  int size() const { return static_cast<int>(variables.size()); }
  void AddLink(Variable row, Variable column, std::shared_ptr<const Matrix> matrix);

  double CostOf(const Assignment& values) const;

  // By moment, the usage less the room. The values fit if none is positive.
  std::vector<double> Excess(const Assignment& values) const;

  // None yet, but on the scale of this model.
  Prices FirstPrices() const;

  std::vector<Choice> variables;
  std::vector<Link> links;
  std::vector<double> room;  // By moment.
  double fixed_cost = 0;
};

// A model with a variable for each node. Strategies that fit the problem fit the model, and cost
// at least `offset + unit * model.CostOf(strategies)`: just that, but for rounding and the ceiling.
struct ScaledModel {
  // The unit is the least that keeps a solution of `known_cost` below the ceiling, or else 1.
  ScaledModel(const Problem& problem, std::optional<Total> known_cost);

  Model model;
  Total offset = 0, unit = 1;
};

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_MODEL_MODEL_H_

// Assignments around a given one, few enough that elimination finds the best of them exactly,
// though far too many to list. A random region of the graph is free. Where it is too densely
// linked, variables keep only their most promising values, or just their present one.
// It refers to the model.

#ifndef MESHPLAN_SERVER_SOLVE_SEARCH_NEIGHBORHOOD_H_
#define MESHPLAN_SERVER_SOLVE_SEARCH_NEIGHBORHOOD_H_

#include <optional>
#include <random>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/solver/primitives/elimination.h"
#include "core/solver/primitives/prices.h"
#include "server/solve/model/model.h"

namespace meshplan::strategies {

using Random = std::mt19937;

class Neighborhood {
 public:
  struct Shape {
    int variables = 0;      // In the region, at most.
    int seeds = 1;          // The places from which it grows.
    double max_work = 0;    // To eliminate one variable.
    double kept_share = 0;  // Of a variable's values, each time that it must give up some.
  };

  // `ranked` gives all values of a variable: its present one, then the most promising first.
  Neighborhood(const Model& model, Assignment center, const Shape& shape,
               absl::FunctionRef<std::vector<int>(Variable)> ranked, Random& random);

  // The least in cost and price together.
  Assignment Best(const Prices& prices) const;

 private:
  struct Free {
    Variable variable;
    std::vector<int> values;
  };

  void Tabulate(const std::vector<Variable>& order);

  const Model& model_;
  Assignment center_;
  std::vector<Free> free_;     // The first tables are theirs.
  std::vector<Table> tables_;  // Without prices.
  std::optional<Elimination> elimination_;
};

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_SEARCH_NEIGHBORHOOD_H_

// The reduced costs that a relaxation leaves.

#ifndef MESHPLAN_SERVER_SOLVE_SEARCH_RESIDUAL_H_
#define MESHPLAN_SERVER_SOLVE_SEARCH_RESIDUAL_H_

#include <optional>
#include <vector>

#include "core/solver/primitives/elimination.h"
#include "server/solve/model/model.h"

namespace meshplan::strategies {

// A model as a relaxation leaves it: an assignment that fits costs at least `bound` plus its
// entries in the tables. None is negative, and those of good assignments are small enough for
// floats.
struct Residual {
  struct Outcome {
    double bound = 0;
    std::optional<Assignment> values;  // The best at the relaxation's prices, or close to that.
  };

  // Drops the values that cannot lead below `to_beat`, and eliminates the variables. That sees the
  // cycles which messages do not. Where the graph is too wide, it still gives a bound.
  Outcome Eliminate(const Model& model, double to_beat) const;

  double bound = 0;
  std::vector<Table> variables;
  std::vector<Table> links;  // Shaped like their matrices.
};

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_SEARCH_RESIDUAL_H_

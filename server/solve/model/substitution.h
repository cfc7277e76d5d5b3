// Records what presolve has removed, so that a solution of the smaller model gives one of the
// whole.

#ifndef MESHPLAN_SERVER_SOLVE_MODEL_SUBSTITUTION_H_
#define MESHPLAN_SERVER_SOLVE_MODEL_SUBSTITUTION_H_

#include <vector>

#include "server/solve/model/model.h"

namespace meshplan::strategies {

// States each variable of a model as a function of one variable of a smaller model, or of none.
struct Substitution {
  static constexpr Variable kNone = -1;

  struct Source {
    Variable variable = kNone;
    std::vector<int> values;  // For each value of `variable`. With kNone, the only one.
  };

  static Substitution Identity(const Model& model);

  // The smaller model, whose assignments cost and use what their expansions do in `model`.
  Model Apply(const Model& model) const;

  Assignment Expand(const Assignment& values) const;

  // Continues to the still smaller model of `next`.
  void Append(const Substitution& next);

  std::vector<Source> sources;  // By variable of the larger model.
  int variables = 0;            // Of the smaller one.
};

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_MODEL_SUBSTITUTION_H_

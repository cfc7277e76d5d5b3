// An assignment with its cost and its memory over time. It need not fit. It refers to the model.

#ifndef MESHPLAN_SERVER_SOLVE_SEARCH_CANDIDATE_H_
#define MESHPLAN_SERVER_SOLVE_SEARCH_CANDIDATE_H_

#include <utility>
#include <vector>

#include "core/solver/primitives/elimination.h"
#include "core/solver/primitives/peak_tree.h"
#include "core/solver/primitives/prices.h"
#include "server/solve/model/model.h"

namespace meshplan::strategies {

class Candidate {
 public:
  Candidate(const Model& model, Assignment values);

  const Assignment& values() const { return values_; }
  double cost() const { return cost_; }
  const PeakTree& excess() const { return excess_; }
  bool fits() const { return excess_.Peak() <= 0; }

  // The lower, the better: fitting comes first, then being close to it, then cost.
  std::pair<double, double> Rank() const { return {std::max(0.0, excess_.Peak()), cost_}; }

  void Assign(const Assignment& values);

  // Takes parts of `other`, if that is better. The variables in which the two differ fall into
  // parts that no link joins, so each part has its own cost and usage, and choosing among them is
  // a knapsack problem. `prices` give the first guess at it.
  void Mix(const Assignment& other, const Prices& prices);

 private:
  struct Part;

  std::vector<Part> PartsOf(const Assignment& other) const;
  void Toggle(Part& part);
  void MakeFit(std::vector<Part>& parts);
  void TakeSavings(std::vector<Part>& parts, const Prices& prices);

  const Model* model_;
  Assignment values_;
  double cost_;
  PeakTree excess_;
};

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_SEARCH_CANDIDATE_H_

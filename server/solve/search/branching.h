// Branch and bound, the lowest bound first. It raises the incumbent's bound beyond what one
// relaxation can, and on a small model all the way to a proof. It refers to both arguments.

#ifndef MESHPLAN_SERVER_SOLVE_SEARCH_BRANCHING_H_
#define MESHPLAN_SERVER_SOLVE_SEARCH_BRANCHING_H_

#include <memory>
#include <optional>
#include <queue>
#include <vector>

#include "core/solver/primitives/prices.h"
#include "server/solve/model/model.h"
#include "server/solve/search/incumbent.h"
#include "server/solve/search/relaxation.h"

namespace meshplan::strategies {

class Branching {
 public:
  Branching(const Model& model, Incumbent& incumbent) : model_(model), incumbent_(incumbent) {}

  // Bounds one branch, and drops it or splits it in two. The first starts from the arguments.
  void Step(const Relaxation& relaxation, const Prices& prices);

 private:
  // That a variable has a value, or that it has another.
  struct Decision {
    Variable variable = 0;
    int value = 0;
    bool has_value = false;
  };
  struct Branch {
    // The deeper of two equal branches is closer to its end.
    bool operator<(const Branch& other) const {
      return bound != other.bound ? bound > other.bound : decisions.size() < other.decisions.size();
    }

    double bound = 0;
    std::vector<Decision> decisions;
    Prices prices;
    std::shared_ptr<const Table> messages;  // Its parent's, while there is memory for them.
  };

  std::vector<std::vector<bool>> Allowed(const Branch& branch) const;
  bool CanFit(const std::vector<std::vector<bool>>& allowed) const;
  void Explore(Branch branch);

  const Model& model_;
  Incumbent& incumbent_;
  std::optional<Relaxation> relaxation_;
  std::priority_queue<Branch> open_;
};

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_SEARCH_BRANCHING_H_

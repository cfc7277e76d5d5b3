#include "core/solver/branching.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "core/base/tuning.h"

namespace meshplan {

double BranchedBound(absl::Span<const PricedProblem> priced, double budget) {
  using Branch = std::vector<PricedProblem::Prefix>;  // At each price.
  const Problem& problem = priced.front().problem();
  std::multimap<double, Branch> by_bound = {{0, Branch(priced.size())}};
  for (int taken = 0; taken < kTuning.max_branches; ++taken) {
    const int stage = by_bound.begin()->second.front().stages;
    if (stage == problem.stages.size()) break;
    const Branch lowest = std::move(by_bound.extract(by_bound.begin()).mapped());
    for (int variant = 0; variant < problem.subproblems[problem.stages[stage]].variants.size();
         ++variant) {
      Branch branch;
      double bound = 0;
      for (size_t i = 0; i < priced.size(); ++i) {
        branch.push_back(priced[i].Extended(lowest[i], variant));
        bound = std::max(bound, priced[i].Bound(budget, branch.back()));
      }
      by_bound.emplace(bound, std::move(branch));
    }
  }
  return by_bound.begin()->first;
}

}  // namespace meshplan

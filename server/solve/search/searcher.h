// One thread's search of a model with at least one variable. Each round
//   1. moves prices and messages together, which gives a bound and a rough assignment;
//   2. improves that through one neighborhood after another;
//   3. crosses it with the incumbent, and improves the result.
// The first searcher's rounds grow longer and continue each other, for the sake of the bound, and
// end with branch and bound once that stalls. The others begin theirs afresh, to land in other
// places.

#ifndef MESHPLAN_SERVER_SOLVE_SEARCH_SEARCHER_H_
#define MESHPLAN_SERVER_SOLVE_SEARCH_SEARCHER_H_

#include <optional>

#include "absl/time/time.h"
#include "core/solver/primitives/prices.h"
#include "server/solve/model/model.h"
#include "server/solve/search/branching.h"
#include "server/solve/search/candidate.h"
#include "server/solve/search/incumbent.h"
#include "server/solve/search/neighborhood.h"
#include "server/solve/search/relaxation.h"

namespace meshplan::strategies {

class Searcher {
 public:
  Searcher(const Model& model, Incumbent& incumbent, int index);

  void Run();

 private:
  Candidate Relax(int sweeps, double first_step);
  void Branch(absl::Duration time);
  void Improve(Candidate& candidate, const Assignment& guide, absl::Duration patience);
  void SearchAround(Candidate& candidate, const Assignment& guide);
  std::vector<int> Ranked(Variable v, int present, int guide, double noise);
  double LogUniform(double low, double high);

  // Whether there is time for another step as long as the longest so far.
  bool HasTime();

  const Model& model_;
  Incumbent& incumbent_;
  const int index_;
  Random random_;
  Relaxation relaxation_;
  Prices prices_;
  Branching branching_;
  absl::Time step_start_;
  absl::Duration longest_step_, sweep_time_;
};

}  // namespace meshplan::strategies

#endif  // MESHPLAN_SERVER_SOLVE_SEARCH_SEARCHER_H_

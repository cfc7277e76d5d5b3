// The solver for a chain that is dealt out to the meshes of a pipeline: where to cut it, and what
// each mesh chooses within its own budget. Budgets are in bytes.

#ifndef MESHPLAN_CORE_SOLVER_PIPELINE_H_
#define MESHPLAN_CORE_SOLVER_PIPELINE_H_

#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "core/solver/problem.h"
#include "core/solver/search.h"

namespace meshplan {

// By run of a chain's stages: the mesh that has it. Runs go in rounds that reach each mesh once.
using Route = std::vector<int>;

// Cuts a chain into the runs of a route. It makes the heaviest run of each round light, where a run
// weighs less on a mesh with more capacity. Returns where the runs after the first begin.
std::vector<int> BalancedCuts(absl::Span<const double> weights, absl::Span<const double> capacities,
                              const Route& route);

// No solution with these cuts takes fewer seconds in all, if each mesh has only its `room` more
// memory than it needs for `solution`. `in_flight` is as below.
double PipelineBound(const Problem& problem, double traffic_weight, const Solution& solution,
                     absl::Span<const int> cuts, const Route& route,
                     absl::Span<const double> in_flight, absl::Span<const double> room);

// Finds a fast solution of a problem whose stages are dealt out to meshes, each with its own
// budget.
//
// One search of the whole chain collects choices, and fixes the cuts and what crosses them. Each
// mesh then mixes these choices for itself, since an early one keeps more micro-batches at once.
class PipelineSearch {
 public:
  struct Result {
    Solution solution;               // With the costs of one micro-batch, as in the problem.
    std::vector<double> peak_bytes;  // By mesh.
    double seconds = 0;              // Of the busiest mesh.
  };

  // `in_flight` says for each mesh how many times it holds what its stages keep, and `speeds` how
  // many times faster it is than the problem says. The cuts are made for `budgets`, unless they are
  // given.
  PipelineSearch(Problem problem, double traffic_weight, std::vector<double> in_flight,
                 std::vector<double> speeds, Route route, const std::vector<double>& budgets,
                 const std::vector<int>& cuts = {});

  const std::vector<int>& cuts() const { return cuts_; }
  std::optional<Result> Fastest(absl::Span<const double> budgets) const;

 private:
  std::optional<Solution> FastestOn(int mesh, absl::Span<const int> stages, double budget) const;
  std::vector<int> CutsBy(const Solution& solution, const Cost& weights,
                          absl::Span<const double> capacities) const;

  const std::vector<double> in_flight_, speeds_;
  const Route route_;
  const double traffic_weight_;
  const Problem problem_;  // As if every mesh were the first.
  Search search_;
  Solution seed_;
  std::vector<int> cuts_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SOLVER_PIPELINE_H_

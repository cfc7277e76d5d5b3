#include "server/solve/search/solve.h"

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "server/solve/model/model.h"
#include "server/solve/model/reduction.h"
#include "server/solve/search/exhaustive.h"
#include "server/solve/search/incumbent.h"
#include "server/solve/search/searcher.h"

namespace meshplan::strategies {
namespace {

void SearchModel(const Model& model, int threads, Incumbent& incumbent) {
  if (model.size() == 0) {
    incumbent.Offer(Candidate(model, {}));
    return incumbent.RaiseBound(model.fixed_cost);
  }
  std::vector<std::jthread> helpers;
  for (int index = 1; index < threads; ++index) {
    helpers.emplace_back([&, index] { Searcher(model, incumbent, index).Run(); });
  }
  Searcher(model, incumbent, 0).Run();
}

// Improves `result` by way of a model. Returns whether it found a cost below that model's ceiling.
bool SolveScaled(const Problem& problem, ScaledModel scaled, absl::Time trial_end,
                 const Options& options, Result& result) {
  Incumbent incumbent(trial_end, options.deadline);
  if (const std::optional<Reduction> reduction = Reduce(std::move(scaled.model), trial_end)) {
    SearchModel(reduction->model, options.threads, incumbent);
    if (const std::optional<Assignment> values = incumbent.values()) {
      Strategies found = reduction->substitution.Expand(*values);
      if (const Total cost = CostOf(problem, found); cost < result.cost && Fits(problem, found)) {
        result.strategies = std::move(found);
        result.cost = cost;
      }
    }
  } else {
    incumbent.RaiseBound(kCeiling);
  }
  const Total bound = scaled.offset + scaled.unit * static_cast<int64_t>(incumbent.bound());
  result.lower_bound = std::max(result.lower_bound, bound);
  return incumbent.cost() < kCeiling;
}

}  // namespace

std::optional<Result> Solve(const Problem& problem, const Options& options) {
  Result result{.strategies = LeastUsage(problem), .lower_bound = absl::Int128Min()};
  if (!Fits(problem, result.strategies)) return std::nullopt;
  result.cost = CostOf(problem, result.strategies);

  // Huge costs are meant to forbid, and taking them so shrinks a problem most. Only where they
  // cannot be avoided, or not in half the time, is the unit made large enough to weigh them.
  const absl::Time halfway = absl::Now() + (options.deadline - absl::Now()) / 2;
  const bool is_found =
      SolveScaled(problem, ScaledModel(problem, std::nullopt), halfway, options, result);
  if (result.lower_bound == result.cost || absl::Now() >= options.deadline) return result;

  constexpr int64_t kExhaustiveWork = 5'000'000;  // Some hundredths of a second.
  const bool is_optimal = SearchExhaustively(problem, kExhaustiveWork, result.strategies);
  result.cost = CostOf(problem, result.strategies);
  if (is_optimal) {
    result.lower_bound = result.cost;
  } else if (!is_found) {
    SolveScaled(problem, ScaledModel(problem, result.cost), options.deadline, options, result);
  }
  return result;
}

}  // namespace meshplan::strategies

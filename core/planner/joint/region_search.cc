#include "core/planner/joint/region_search.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <memory>
#include <set>
#include <utility>

#include "core/base/status.h"
#include "core/planner/joint/budget_trials.h"
#include "core/planner/space/layout_tape.h"
#include "core/solver/search.h"

namespace meshplan {

// Free regions save memory for less than keep modes do. So besides the best layout so far, it tries
// those that the joint search would take in more memory, for as long as they gain.
absl::Status RegionSearch::Refine(int64_t budget, Deadline& deadline, SpeculativePool& pool,
                                  std::optional<Candidate>& best) {
  if (best && best->is_free) return absl::OkStatus();
  Search search = best && best->search ? *best->search : Search(evaluator_.problem(), 1);
  const std::optional<Candidate> given = best;
  Candidate seed = best ? *best : Candidate{.solution = search.Leanest()};
  std::set<std::vector<int>> seen;
  std::deque<Candidate> seeds;
  std::deque<SpeculativePool::Task<absl::StatusOr<std::optional<Candidate>>>> tasks;
  const auto add_seed = [&] {
    if (!seen.insert(ChoicesKey(seed.solution)).second) return;
    seeds.push_back(seed);
    tasks.emplace_back(pool, [=, this](std::stop_token stop) {
      return FitRegions(seed, budget, deadline.Or(std::move(stop)), given);
    });
  };
  add_seed();
  absl::Span<const double> factors = kTuning.region_seed_factors;
  for (int tried = 1; best ? !deadline.CheckOptional() : !deadline.Check();
       ++tried, seeds.pop_front(), tasks.pop_front()) {
    for (; seeds.size() < pool.threads() && !factors.empty(); factors.remove_prefix(1)) {
      seed.solution = search.Fastest(factors.front() * budget).solution.value_or(seed.solution);
      add_seed();
    }
    if (seeds.empty()) break;
    std::optional<Candidate> found;
    if (IsWorthRegions(seeds.front(), budget, best)) {
      ASSIGN_OR_RETURN(found, tasks.front().Get());
    }
    if (IsFaster(found, best)) {
      best = std::move(found);
    } else if (tried >= (given && !IsFaster(best, given) ? 2 : 3)) {
      break;
    }
  }
  tasks.clear();
  return best ? MinimizeRecomputedFlop(budget, deadline, *best) : absl::OkStatus();
}

absl::StatusOr<std::vector<Candidate>> RegionSearch::Smallest(const Candidate& seed) {
  ASSIGN_OR_RETURN(Searches* const searches, SearchesFor(seed.solution));
  std::vector<Candidate> candidates;
  for (const auto& found : {searches->flat.Smallest(), searches->nested.Smallest()}) {
    if (!found) continue;
    ASSIGN_OR_RETURN(Candidate candidate, Evaluate(seed, *found));
    candidates.push_back(std::move(candidate));
  }
  return candidates;
}

absl::StatusOr<Candidate> RegionSearch::Evaluate(Candidate seed,
                                                 const Recomputation& recomputation) {
  seed.price = kInfinity;
  seed.checkpoints = ByNode(recomputation.checkpoints, evaluator_.model());
  return evaluator_.Evaluate(std::move(seed));
}

absl::StatusOr<RegionSearch::Searches*> RegionSearch::SearchesFor(const Solution& solution) {
  const auto make = [&]() -> absl::StatusOr<std::unique_ptr<Searches>> {
    ASSIGN_OR_RETURN(PlainStep plain, evaluator_.Record(solution));
    return std::make_unique<Searches>(std::move(plain));
  };
  const auto& searches = searches_.Get(ChoicesKey(solution), make);
  RETURN_IF_ERROR(searches.status());
  return searches->get();
}

// No region changes the time without regions, or the memory of the update.
bool RegionSearch::IsWorthRegions(const Candidate& seed, int64_t budget,
                                  const std::optional<Candidate>& best) const {
  return seed.solution.update_bytes() <= budget * kTuning.update_memory_error &&
         (!best || evaluator_.EstimatedPlainSeconds(seed) <=
                       evaluator_.EstimatedSeconds(*best) * (1 - kTuning.significant_share));
}

absl::StatusOr<std::optional<Candidate>> RegionSearch::FitRegions(const Candidate& seed,
                                                                  int64_t budget, Deadline deadline,
                                                                  std::optional<Candidate> best) {
  if (deadline.Check() || !IsWorthRegions(seed, budget, best)) return best;
  ASSIGN_OR_RETURN(Searches* const searches, SearchesFor(seed.solution));
  if (searches->plain.update_peak_bytes > budget || !CanBeat(searches->plain.seconds, best))
    return best;

  const auto offer = [&](const Candidate& candidate) { Offer(candidate, budget, best); };
  RETURN_IF_ERROR(TryRegions(seed, searches->flat, budget, deadline, offer, best));
  // Long regions pay only where much is recomputed anyway.
  if (CanBeat(searches->plain.seconds +
                  evaluator_.model().micro_batches() * searches->plain.tape.ForwardSeconds() / 2,
              best)) {
    RETURN_IF_ERROR(TryRegions(seed, searches->nested, budget, deadline, offer, best));
  }
  return best;
}

absl::Status RegionSearch::TryRegions(const Candidate& seed, CheckpointSearch& search,
                                      int64_t budget, Deadline& deadline,
                                      absl::FunctionRef<void(const Candidate&)> offer,
                                      const std::optional<Candidate>& to_beat) {
  const double plain_seconds = evaluator_.EstimatedPlainSeconds(seed);
  // The first replay may show that there is more room than the search thinks.
  double needed_share = 1 + kTuning.equal_time_share;
  return TryBudgets(
      budget, budget, deadline, [&](double allowed) -> absl::StatusOr<std::optional<Trial>> {
        std::optional<Recomputation> found = search.Fastest(std::llround(std::min(allowed, 1e18)));
        const bool is_smallest = !found;
        if (is_smallest) found = search.Smallest();
        if (!found) return std::nullopt;
        const double seconds = plain_seconds + evaluator_.model().micro_batches() * found->seconds;
        const double share = std::exchange(needed_share, 1 - kTuning.significant_share);
        if (to_beat && seconds > share * evaluator_.EstimatedSeconds(*to_beat)) return std::nullopt;
        ASSIGN_OR_RETURN(const Candidate candidate, Evaluate(seed, *found));
        const bool goes_on = !to_beat || IsInReach(candidate, budget, to_beat->seconds());
        offer(candidate);
        if (!goes_on) return std::nullopt;
        return Trial{1.0 * found->peak_bytes, candidate.peak_bytes(), is_smallest};
      });
}

// Measured times vary from run to run, and counts of operations do not. So among plans that
// measurements cannot tell apart, the one that recomputes the fewest wins.
absl::Status RegionSearch::MinimizeRecomputedFlop(int64_t budget, Deadline& deadline,
                                                  Candidate& best) {
  const double limit =
      best.seconds() + kTuning.measurement_noise * best.replayed->step_by_origin.measured_seconds;
  if (limit == best.seconds() || best.replayed->recompute_flop == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Searches* const searches, SearchesFor(best.solution));
  const Tape tape = searches->plain.tape.CountingFlop();
  FlatSearch search(tape);
  return TryRegions(Candidate(best), search, budget, deadline, [&](const Candidate& candidate) {
    if (candidate.Fits(budget) && candidate.seconds() <= limit &&
        candidate.replayed->recompute_flop < best.replayed->recompute_flop) {
      best = candidate;
    }
  });
}

}  // namespace meshplan

#include "core/planner/refiner.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <memory>
#include <set>
#include <utility>

#include "core/graph/status.h"
#include "core/planner/layout_tape.h"
#include "core/solver/search.h"

namespace meshplan {

// Free regions save memory for less than keep modes do. So besides the best layout so far, it tries
// those that the joint search would take in more memory, for as long as they gain.
absl::Status Refiner::Refine(int64_t budget, Deadline& deadline, Lookahead& lookahead,
                             std::optional<Candidate>& best) {
  if (best && best->is_free) return absl::OkStatus();
  Search search(evaluator_.problem(), best ? best->traffic_weight : 1);
  const std::optional<Candidate> given = best;
  Candidate seed = best ? *best : Candidate{.solution = search.Smallest()};
  std::set<std::vector<int>> seen;
  std::deque<Candidate> seeds;
  std::deque<Lookahead::Task<absl::StatusOr<std::optional<Candidate>>>> tasks;
  const auto add_seed = [&] {
    if (!seen.insert(ChoicesKey(seed.solution)).second) return;
    seeds.push_back(seed);
    tasks.emplace_back(lookahead, [=, this](std::stop_token stop) {
      return FitRegions(seed, budget, deadline.Or(std::move(stop)), given);
    });
  };
  add_seed();
  std::deque<double> factors = {1.1, 1.3, 2, 4, 1e9};
  for (int tried = 1; !deadline.Check(); ++tried, seeds.pop_front(), tasks.pop_front()) {
    for (; seeds.size() < lookahead.threads() && !factors.empty(); factors.pop_front()) {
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
    } else if (tried > 2) {
      break;
    }
  }
  tasks.clear();
  return best ? SpareFlop(budget, deadline, *best) : absl::OkStatus();
}

absl::StatusOr<std::vector<Candidate>> Refiner::Smallest(const Candidate& seed) {
  ASSIGN_OR_RETURN(Searches* const searches, SearchesFor(seed.solution));
  std::vector<Candidate> candidates;
  for (const auto& found : {searches->flat.Smallest(), searches->nested.Smallest()}) {
    if (!found) continue;
    ASSIGN_OR_RETURN(Candidate candidate, Evaluate(seed, *found));
    candidates.push_back(std::move(candidate));
  }
  return candidates;
}

absl::StatusOr<Candidate> Refiner::Evaluate(Candidate seed, const Recomputation& recomputation) {
  seed.checkpoints = ByNode(recomputation.checkpoints, evaluator_.model());
  return evaluator_.Evaluate(std::move(seed));
}

absl::StatusOr<Refiner::Searches*> Refiner::SearchesFor(const Solution& solution) {
  const auto make = [&]() -> absl::StatusOr<std::unique_ptr<Searches>> {
    ASSIGN_OR_RETURN(PlainStep plain, evaluator_.Record(solution));
    return std::make_unique<Searches>(std::move(plain));
  };
  const auto& searches = searches_.Get(ChoicesKey(solution), make);
  RETURN_IF_ERROR(searches.status());
  return searches->get();
}

// No region changes the time without regions, or the memory of the update.
bool Refiner::IsWorthRegions(const Candidate& seed, int64_t budget,
                             const std::optional<Candidate>& best) const {
  return seed.solution.update_bytes() <= budget * 1.01 &&
         (!best || evaluator_.EstimatedPlainSeconds(seed) <=
                       evaluator_.EstimatedSeconds(*best) * (1 - kSignificant));
}

absl::StatusOr<std::optional<Candidate>> Refiner::FitRegions(const Candidate& seed, int64_t budget,
                                                             Deadline deadline,
                                                             std::optional<Candidate> best) {
  if (deadline.Check() || !IsWorthRegions(seed, budget, best)) return best;
  ASSIGN_OR_RETURN(Searches* const searches, SearchesFor(seed.solution));
  if (searches->plain.update_peak_bytes > budget || !CanBeat(searches->plain.seconds, best))
    return best;

  const auto offer = [&](const Candidate& candidate) { Offer(candidate, budget, best); };
  RETURN_IF_ERROR(AimRegions(seed, searches->flat, budget, deadline, offer));
  // Long regions pay only where much is recomputed anyway.
  if (CanBeat(searches->plain.seconds +
                  evaluator_.model().micro_batches() * searches->plain.tape.ForwardSeconds() / 2,
              best)) {
    RETURN_IF_ERROR(AimRegions(seed, searches->nested, budget, deadline, offer));
  }
  return best;
}

absl::Status Refiner::AimRegions(const Candidate& seed, CheckpointSearch& search, int64_t budget,
                                 Deadline& deadline,
                                 absl::FunctionRef<void(const Candidate&)> offer) {
  return Aim(budget, budget, deadline, [&](double allowed) -> absl::StatusOr<std::optional<Shot>> {
    std::optional<Recomputation> found = search.Fastest(std::llround(std::min(allowed, 1e18)));
    const bool is_smallest = !found;
    if (is_smallest) found = search.Smallest();
    if (!found) return std::nullopt;
    ASSIGN_OR_RETURN(const Candidate candidate, Evaluate(seed, *found));
    offer(candidate);
    return Shot{1.0 * found->peak_bytes, candidate.peak_bytes(), is_smallest};
  });
}

// Measured times vary from run to run, and counts of operations do not. So among plans that
// measurements cannot tell apart, the one that recomputes the fewest wins.
absl::Status Refiner::SpareFlop(int64_t budget, Deadline& deadline, Candidate& best) {
  constexpr double kNoise = 0.05;
  const double limit = best.seconds() + kNoise * best.replayed->step_by_origin.measured_seconds;
  if (limit == best.seconds() || best.replayed->recompute_flop == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Searches* const searches, SearchesFor(best.solution));
  const Tape tape = searches->plain.tape.CountingFlop();
  FlatSearch search(tape);
  return AimRegions(Candidate(best), search, budget, deadline, [&](const Candidate& candidate) {
    if (candidate.Fits(budget) && candidate.seconds() <= limit &&
        candidate.replayed->recompute_flop < best.replayed->recompute_flop) {
      best = candidate;
    }
  });
}

}  // namespace meshplan

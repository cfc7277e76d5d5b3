// The part of MeshPlanner that chooses regions freely, once the sharding is fixed.

#include <algorithm>
#include <cmath>
#include <deque>
#include <memory>
#include <set>
#include <utility>

#include "core/graph/status.h"
#include "core/planner/layout_tape.h"
#include "core/planner/mesh_planner.h"
#include "core/planner/step_time.h"
#include "core/sharding/lowering.h"

namespace meshplan {

// Free regions save memory for less than keep modes do. So besides the best layout so far, it tries
// those that the joint search would take in more memory, for as long as they gain.
absl::Status MeshPlanner::Refine(int64_t budget, Deadline& deadline, Lookahead& lookahead,
                                 std::optional<Candidate>& best) {
  if (arrangement_.meshes > 1 || (best && best->is_free)) return absl::OkStatus();
  Search search(space_.problem, best ? best->traffic_weight : 1);
  const std::optional<Candidate> given = best;
  Candidate seed = best ? *best : Candidate{.solution = search.Smallest()};
  std::set<std::vector<int>> seen;
  std::deque<Candidate> seeds;
  std::deque<Lookahead::Task<absl::StatusOr<std::optional<Candidate>>>> tasks;
  const auto add_seed = [&] {
    if (!seen.insert(KeyOf(seed.solution)).second) return;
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

absl::StatusOr<MeshPlanner::RegionSearches*> MeshPlanner::SearchesFor(const Solution& solution) {
  const auto make = [&]() -> absl::StatusOr<std::unique_ptr<RegionSearches>> {
    const Layout layout = LayoutOf({.solution = solution, .checkpoints = Checkpoints()});
    const Program program = Lower(model_, layout);
    ASSIGN_OR_RETURN(const Recording recording, runner_.RecordProgram(program, optimizer_));
    return std::make_unique<RegionSearches>(
        TapeOf(model_, layout, pins_, recording, timing_),
        StepTime(program, recording.replay, optimizer_, timing_).total(),
        recording.replay.update_peak.total());
  };
  const auto& searches = searches_.Get(KeyOf(solution), make);
  RETURN_IF_ERROR(searches.status());
  return searches->get();
}

// No region changes the time without regions, or the memory of the update.
bool MeshPlanner::IsWorthRegions(const Candidate& seed, int64_t budget,
                                 const std::optional<Candidate>& best) const {
  return seed.solution.update_bytes() <= budget * 1.01 &&
         (!best || PlainCost(seed) <= Cost(*best) * (1 - kSignificant));
}

absl::StatusOr<std::optional<Candidate>> MeshPlanner::FitRegions(const Candidate& seed,
                                                                 int64_t budget, Deadline deadline,
                                                                 std::optional<Candidate> best) {
  if (deadline.Check() || !IsWorthRegions(seed, budget, best)) return best;
  ASSIGN_OR_RETURN(RegionSearches* const searches, SearchesFor(seed.solution));
  if (searches->update_peak > budget || !CanBeat(searches->seconds, best)) return best;

  const auto offer = [&](const Candidate& candidate) { Offer(candidate, budget, best); };
  RETURN_IF_ERROR(AimRegions(seed, searches->flat, budget, deadline, offer));
  // Long regions pay only where much is recomputed anyway.
  if (CanBeat(searches->seconds + model_.micro_batches() * searches->tape.ForwardSeconds() / 2,
              best)) {
    RETURN_IF_ERROR(AimRegions(seed, searches->nested, budget, deadline, offer));
  }
  return best;
}

absl::Status MeshPlanner::AimRegions(const Candidate& seed, CheckpointSearch& search,
                                     int64_t budget, Deadline& deadline,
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
absl::Status MeshPlanner::SpareFlop(int64_t budget, Deadline& deadline, Candidate& best) {
  constexpr double kNoise = 0.05;
  const double limit = best.seconds() + kNoise * best.replayed->step_by_origin.measured_seconds;
  if (limit == best.seconds() || best.replayed->recompute_flop == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const RegionSearches* const searches, SearchesFor(best.solution));
  const Tape tape = searches->tape.CountingFlop();
  FlatSearch search(tape);
  return AimRegions(Candidate(best), search, budget, deadline, [&](const Candidate& candidate) {
    if (Fits(candidate, budget) && candidate.seconds() <= limit &&
        candidate.replayed->recompute_flop < best.replayed->recompute_flop) {
      best = candidate;
    }
  });
}

}  // namespace meshplan

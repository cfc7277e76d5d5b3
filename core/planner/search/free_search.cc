#include "core/planner/search/free_search.h"

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_format.h"
#include "core/base/status.h"
#include "core/plan/infeasible.h"
#include "core/planner/search/arrangement_search.h"
#include "core/planner/search/device_memory.h"
#include "core/planner/search/polish.h"
#include "core/planner/space/layout_tape.h"

namespace meshplan {
namespace {

std::string WhyItLost(const TimeByKind& loser, const TimeByKind& winner) {
  const std::pair<double, std::string_view> excesses[] = {
      {loser.compute_seconds - winner.compute_seconds, "in kernels"},
      {loser.recompute_seconds - winner.recompute_seconds, "to recompute"},
      {loser.collective_seconds - winner.collective_seconds, "in collectives on activations"},
      {loser.parameter_traffic_seconds - winner.parameter_traffic_seconds, "in parameter traffic"},
      {loser.optimizer_seconds - winner.optimizer_seconds, "in the optimizer"},
      {loser.offload_seconds - winner.offload_seconds, "to offload"},
      {loser.pipeline_seconds - winner.pipeline_seconds, "waiting in the pipeline"},
      {loser.launch_seconds - winner.launch_seconds, "waiting for the host"}};
  if (loser.total() < winner.total() * (1 - kTuning.significant_share))
    return "too little faster for its stages";
  if (loser.total() < winner.total() * (1 + kTuning.significant_share)) return "no faster";
  const auto& [seconds, where] = *std::ranges::max_element(excesses);
  return seconds < 0.999 ? absl::StrFormat("%.3g ms more %s", seconds * 1e3, where)
                         : absl::StrFormat("%.2f s more %s", seconds, where);
}

class FreeSearch {
 public:
  FreeSearch(Workload& workload, Deadline& deadline)
      : workload_(workload),
        options_(workload.options()),
        deadline_(deadline),
        planners_(workload),
        pool_(options_.threads) {}

  // It builds on the calls before it, unless the last of those had a smaller budget.
  absl::StatusOr<Finding> Run(const Budget& limit, const SearchObserver& observe) {
    const int64_t budget = limit.bytes;
    if (budget > std::exchange(last_budget_, budget)) known_ = {};
    if (known_.best) known_.best->approach.spare_bytes = limit.spare_bytes;
    ASSIGN_OR_RETURN(ArrangementResults results,
                     SearchArrangements(planners_, planners_.rough_costs().Estimate(budget), budget,
                                        deadline_, pool_, observe, known_));
    for (const SearchedArrangement& searched : results.arrangements) {
      if (!known_.Find(searched.arrangement)) known_.arrangements.push_back(searched);
    }
    auto& [arrangements, best] = results;
    if (best && refines_) {
      const Candidate before = *best;
      RETURN_IF_ERROR(RefineLeaders(budget, results));
      refines_ =
          before.is_free || before.seconds() > best->seconds() * (1 + kTuning.significant_share);
    } else if (!best && !deadline_.Check()) {
      ASSIGN_OR_RETURN(best, WithFreeRegions(budget));
    }
    if (!best || best->peak_bytes() > budget) {
      if (!deadline_.passed())
        return Infeasible(options_, budget, best->peak_bytes(), workload_.WhyOneMicroBatch());
      return absl::DeadlineExceededError(
          "time_limit passed before the search found a plan that fits");
    }
    ASSIGN_OR_RETURN(const std::vector<Gain> gains,
                     Polish(workload_, planners_, budget, deadline_, results, known_.best));
    known_.best = best;
    Finding finding{.winner = *best, .gains = gains};
    std::ranges::stable_sort(arrangements, {}, [](const SearchedArrangement& e) {
      return e.shown() ? e.shown()->seconds() : kInfinity;
    });
    for (const SearchedArrangement& searched : arrangements) {
      if (searched.arrangement == best->planner->arrangement()) continue;
      const std::optional<Candidate>& own = searched.shown();
      finding.runners_up.push_back(
          own ? RunnerUp{searched.arrangement, own->seconds(), own->peak_bytes(),
                         absl::StrCat(own->Fits(budget) ? "" : "does not fit, and ",
                                      WhyItLost(own->replayed->step, best->replayed->step)),
                         own->Fits(budget)}
              : RunnerUp{.arrangement = searched.arrangement, .reason = "does not fit"});
    }
    return finding;
  }

  absl::StatusOr<std::optional<double>> Seconds(int64_t budget) {
    ASSIGN_OR_RETURN(ArrangementResults results,
                     SearchArrangements(planners_, planners_.rough_costs().Estimate(budget), budget,
                                        deadline_, pool_));
    std::optional<Candidate>& best = results.best;
    if (!best) return std::nullopt;
    RETURN_IF_ERROR(RefineLeaders(budget, results));
    RETURN_IF_ERROR(Polish(workload_, planners_, budget, deadline_, results).status());
    return best->seconds();
  }

 private:
  // Free regions take long, so only the winner gets them, and the best plain arrangement.
  absl::Status RefineLeaders(int64_t budget, ArrangementResults& results) {
    auto& [arrangements, best] = results;
    SearchedArrangement *winner = nullptr, *plain = nullptr;
    for (SearchedArrangement& searched : arrangements) {
      if (searched.arrangement == best->planner->arrangement()) winner = &searched;
      if (planners_.IsPlain(searched.arrangement) &&
          IsFaster(searched.best, plain ? plain->best : std::nullopt))
        plain = &searched;
    }
    RETURN_IF_ERROR(best->planner->Refine(budget, deadline_, pool_, winner->best));
    best = winner->best;
    if (!plain || planners_.IsPlain(winner->arrangement) ||
        plain->best->seconds() - plain->best->replayed->step.recompute_seconds / 2 >
            best->seconds()) {
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(plain->best->planner->Refine(budget, deadline_, pool_, plain->best));
    if (IsFaster(plain->best, best)) best = plain->best;
    return absl::OkStatus();
  }

  // Only free regions can still meet the budget. They are not tried below the smallest, so that it
  // is the very limit of what is refused.
  absl::StatusOr<Candidate> WithFreeRegions(int64_t budget) {
    ASSIGN_OR_RETURN(const std::vector<ArrangementPlanner*> planners, LowestMemoryPlanners());
    ASSIGN_OR_RETURN(const Candidate start, SmallestOf(planners));
    ASSIGN_OR_RETURN(Candidate best, Descend(start, budget));
    if (best.peak_bytes() > budget) return best;
    for (ArrangementPlanner* planner : planners) {
      std::optional<Candidate> found;
      if (planner == best.planner) found = best;
      RETURN_IF_ERROR(planner->Refine(budget, deadline_, pool_, found));
      if (found && found->seconds() < best.seconds()) best = *std::move(found);
    }
    return best;
  }

  // For each mesh without a pipeline, the fewest micro-batches that need its least memory.
  absl::StatusOr<std::vector<ArrangementPlanner*>> LowestMemoryPlanners() {
    const std::vector<RoughCost> roughs = planners_.rough_costs().Estimate(0);
    std::vector<ArrangementPlanner*> planners;
    for (const RoughCost& plain : roughs) {
      if (!planners_.IsPlain(plain.arrangement)) continue;
      const RoughCost* lowest = &plain;
      for (const RoughCost& rough : roughs) {
        if (rough.arrangement.mesh == plain.arrangement.mesh &&
            rough.least_bytes < lowest->least_bytes)
          lowest = &rough;
      }
      for (const RoughCost* rough : {&plain, lowest}) {
        if (rough->least_bytes > kTuning.rough_memory_error * lowest->least_bytes) continue;
        ASSIGN_OR_RETURN(ArrangementPlanner * planner, planners_.PlannerOf(rough->arrangement));
        if (planner == nullptr) {
          ASSIGN_OR_RETURN(planner, planners_.PlannerOf(plain.arrangement));
        }
        if (!absl::c_linear_search(planners, planner)) planners.push_back(planner);
      }
    }
    return planners;
  }

  absl::StatusOr<Candidate> SmallestOf(const std::vector<ArrangementPlanner*>& planners) {
    ASSIGN_OR_RETURN(std::vector<Candidate> found,
                     BySize(planners.size(), [&](size_t i) { return planners[i]->Smallest(); }));
    ASSIGN_OR_RETURN(found, BySize(std::min(found.size(), kTuning.max_shrunk),
                                   [&](size_t i) { return found[i].planner->Shrink(found[i]); }));
    if (found.front().host_excess_bytes == 0) return found.front();
    return Invalid("the pins offload at least ", found.front().replayed->host_bytes,
                   " bytes from each device, but host_memory has ", HostBudget(options_.cluster),
                   " for each");
  }

  // Finds so many candidates at once, and puts the smallest first.
  absl::StatusOr<std::vector<Candidate>> BySize(
      size_t count, absl::FunctionRef<absl::StatusOr<Candidate>(size_t)> find) {
    std::deque<SpeculativePool::Task<absl::StatusOr<Candidate>>> tasks;
    for (size_t i = 0; i < count; ++i)
      tasks.emplace_back(pool_, [=](const std::stop_token&) { return find(i); });
    std::vector<Candidate> found;
    for (auto& task : tasks) {
      ASSIGN_OR_RETURN(Candidate candidate, task.Get());
      found.push_back(std::move(candidate));
    }
    std::ranges::stable_sort(found, IsSmaller);
    return found;
  }

  // Without those that need clearly more than their mesh does with another number of micro-batches.
  std::vector<RoughCost> LeanRoughCosts(int64_t budget) const {
    std::vector<RoughCost> roughs = planners_.rough_costs().Estimate(budget);
    std::map<std::pair<Mesh, int>, double> lowest;
    const auto lowest_like = [&](const RoughCost& rough) -> double& {
      return lowest.try_emplace({rough.arrangement.mesh, rough.arrangement.meshes}, kInfinity)
          .first->second;
    };
    for (const RoughCost& rough : roughs)
      lowest_like(rough) = std::min(lowest_like(rough), rough.least_bytes);
    std::erase_if(roughs, [&](const RoughCost& rough) {
      return kTuning.smaller_share * rough.least_bytes > lowest_like(rough);
    });
    return roughs;
  }

  // It descends by the same steps for every budget, and stops at the first that meets it. Else it
  // ends so small that the search finds nothing for one byte less.
  absl::StatusOr<Candidate> Descend(Candidate smallest, int64_t budget) {
    // Half the time is left, so that a refusal comes in time, and so does the plan that it names.
    for (int descent = 0; descent < kTuning.max_descents && !deadline_.IsHalfGone(); ++descent) {
      const int64_t peak = smallest.peak_bytes();
      if (peak <= budget) break;
      std::optional<Candidate> other;
      RETURN_IF_ERROR(smallest.planner->Refine(peak - peak / 50 - 1, deadline_, pool_, other));
      if (!other) break;
      smallest = *std::move(other);
    }
    // Seldom can the search even reach that peak, so it is asked for that first. It is not quite
    // monotonic, so also last. It uses up its budget, so after a success the steps down are long.
    constexpr int kOneByte = 2, kNoByte = 3;
    for (int descent = 0, step = kNoByte; descent < kTuning.max_descents && step <= kNoByte;
         ++descent) {
      const int64_t peak = smallest.peak_bytes();
      if (peak <= budget) break;
      const int64_t steps[] = {peak / 50, peak / 500, 1, 0};
      ASSIGN_OR_RETURN(ArrangementResults other,
                       SearchArrangements(planners_, LeanRoughCosts(peak - steps[step]),
                                          peak - steps[step], deadline_, pool_));
      if (other.best && other.best->peak_bytes() < peak) {
        smallest = *std::move(other.best);
        step = descent <= 1 ? 0 : std::min(step, kOneByte);
      } else {
        step = other.best && descent == 0 ? kOneByte : step + 1;
      }
    }
    return smallest;
  }

  const Workload& workload_;
  const PlanOptions& options_;
  Deadline& deadline_;
  ArrangementPlanners planners_;
  SpeculativePool pool_;
  int64_t last_budget_ = 0;
  ArrangementResults known_;  // Each arrangement's first result, and the last call's winner.
  bool refines_ = true;       // Regions that have gained nothing will not in a little less memory.
};

}  // namespace

absl::StatusOr<Plan> SearchFreely(Workload& workload, int64_t budget, Deadline& deadline,
                                  const SearchObserver& observe) {
  FreeSearch search(workload, deadline);
  return FitDevice(workload, budget,
                   [&](const Budget& limit) { return search.Run(limit, observe); });
}

absl::StatusOr<std::optional<double>> FreeSeconds(Workload& workload, int64_t budget,
                                                  Deadline& deadline) {
  return FreeSearch(workload, deadline).Seconds(budget);
}

}  // namespace meshplan

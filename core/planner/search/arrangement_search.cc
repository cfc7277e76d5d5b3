#include "core/planner/search/arrangement_search.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <deque>
#include <map>
#include <utility>

#include "core/base/status.h"

namespace meshplan {
namespace {

class ArrangementSearch {
 public:
  ArrangementSearch(ArrangementPlanners& planners, int64_t budget, Deadline& deadline,
                    SpeculativePool& pool, const ArrangementResults& roomier)
      : planners_(planners),
        budget_(budget),
        deadline_(deadline),
        pool_(pool),
        roomier_(roomier),
        ranked_(planners.rough_costs().Estimate(budget)),
        least_rough_seconds_(std::ranges::min(ranked_, {}, &RoughCost::seconds).seconds) {
    std::ranges::stable_sort(ranked_, {}, [&](const RoughCost& rough) {
      return HasWon(rough) ? -1 : IsEarly(rough) ? 0 : rough.seconds;
    });
  }

  absl::StatusOr<ArrangementResults> Run(const SearchObserver& observe) && {
    auto& [arrangements, best] = results_;
    for (size_t index = 0; index < ranked_.size(); pending_.erase(index++)) {
      if (!IsWanted(ranked_[index])) continue;
      if (best ? deadline_.CheckOptional() : deadline_.Check()) break;
      if (const SearchedArrangement* lost = HasLost(ranked_[index])) {
        Count(ranked_[index]);
        arrangements.push_back({lost->arrangement, ranked_[index].seconds, {}, lost->shown()});
        continue;
      }
      StartSearches(index);
      RETURN_IF_ERROR(Collect(ranked_[index], pending_.at(index)));
      if (observe && best) observe({best->seconds(), best->planner->Gap(*best, best->bound)});
    }
    deadline_.Check();  // The searches have only copies of it.
    const auto stages = [](const Candidate& x) { return x.planner->arrangement().shape().stages; };
    const double limit = best_seconds_ * (1 + kTuning.equal_time_share);
    for (const SearchedArrangement& other : arrangements) {
      if (other.best && other.best->seconds() < limit && stages(*other.best) < stages(*best))
        best = other.best;
    }
    return std::move(results_);
  }

 private:
  // The proposals of one arrangement at one weight of traffic.
  using PendingSearch = SpeculativePool::Task<absl::StatusOr<std::vector<Candidate>>>;

  bool IsEarly(const RoughCost& rough) const {
    return planners_.IsPlain(rough.arrangement) &&
           rough.seconds <= kTuning.plain_rough_time_error * least_rough_seconds_;
  }

  bool HasWon(const RoughCost& rough) const {
    return roomier_.best && roomier_.best->planner->arrangement() == rough.arrangement;
  }

  // Its result in more memory, if even that does not beat the best so far.
  const SearchedArrangement* HasLost(const RoughCost& rough) const {
    const auto found = std::ranges::find(roomier_.arrangements, rough.arrangement,
                                         &SearchedArrangement::arrangement);
    if (found == roomier_.arrangements.end()) return nullptr;
    const bool could_win =
        found->shown() ? found->shown()->seconds() < best_seconds_ : !results_.best.has_value();
    return could_win ? nullptr : &*found;
  }

  bool IsWanted(const RoughCost& rough) const {
    if (HasWon(rough)) return true;
    if (rough.least_bytes > kTuning.rough_memory_error * budget_) return false;
    if (planners_.IsPlain(rough.arrangement)) return !results_.best || IsEarly(rough);
    // These have a count of their own, since a model may turn out to run in none of them.
    if (!rough.arrangement.row_shares.empty())
      return unequal_ < kTuning.max_with_unequal_rows && IsPromising(rough);
    if (promising_ < kTuning.max_promising && IsPromising(rough)) return true;
    if (promising_ < kTuning.max_with_other_depths && IsOfUntriedDepth(rough)) return true;
    // The rough memory has been too low for all so far, so only a much lower one is worth a try.
    return !results_.best && promising_ > 0 && std::isfinite(rough.seconds) &&
           rough.least_bytes < kTuning.retry_memory_share * least_tried_bytes_;
  }

  // Where memory is short, the rough costs favour shallow and interleaved pipelines. So while the
  // best plan is a pipeline that recomputes much, each depth that could beat it gets a plain
  // pipeline searched.
  bool IsOfUntriedDepth(const RoughCost& rough) const {
    const auto& [arrangements, best] = results_;
    const auto is_alike = [&](const SearchedArrangement& other) {
      return other.arrangement.interleave == 1 && other.best &&
             std::bit_ceil<unsigned>(other.arrangement.meshes) ==
                 std::bit_ceil<unsigned>(rough.arrangement.meshes);
    };
    return best && best->planner->arrangement().meshes > 1 && rough.arrangement.interleave == 1 &&
           rough.arrangement.meshes > 1 &&
           best->replayed->step.recompute_seconds > kTuning.much_recomputation * best->seconds() &&
           rough.seconds < kTuning.comparable_slowdown * best->seconds() &&
           std::ranges::none_of(arrangements, is_alike);
  }

  bool IsPromising(const RoughCost& rough) const {
    if (std::isinf(rough.seconds)) return false;
    const auto& [arrangements, best] = results_;
    int alike = 0;
    // Of those that did about as well as the best, scaled to its time.
    double worst_rough_seconds = 0;
    for (const SearchedArrangement& searched : arrangements) {
      const std::optional<Candidate>& own = searched.shown();
      if (best && own && own->seconds() < kTuning.comparable_slowdown * best->seconds()) {
        worst_rough_seconds = std::max(worst_rough_seconds,
                                       searched.rough_seconds * best->seconds() / own->seconds());
      }
      if (searched.arrangement.mesh != rough.arrangement.mesh ||
          searched.arrangement.meshes != rough.arrangement.meshes ||
          searched.arrangement.row_shares.empty() != rough.arrangement.row_shares.empty())
        continue;
      alike += searched.arrangement.micro_batches > 1;
      // Without a pipeline, more micro-batches only save memory, and so cannot help where none is
      // short.
      if (own && own->is_free &&
          searched.arrangement.micro_batches < rough.arrangement.micro_batches)
        return false;
    }
    return alike < kTuning.max_per_mesh &&
           (!best || rough.seconds < worst_rough_seconds * kTuning.rough_time_error);
  }

  // Whether another try is worth its replay: only more memory could make it faster.
  bool IsInReach(const Candidate& candidate) const {
    const double room = std::max(1.0 * budget_ / candidate.peak_bytes() - 1, 0.0);
    return candidate.seconds() <
           best_seconds_ * (1 - kTuning.significant_share + room * kTuning.time_per_memory);
  }

  // Of this arrangement, and of those that look as if they will follow. An early search has a
  // slower plan to beat than it will have in its turn, so it only makes more tries than are needed.
  void StartSearches(size_t index) {
    std::vector<size_t> fresh;
    for (int count = 0; index < ranked_.size() && count < pool_.threads(); ++index) {
      if (!IsWanted(ranked_[index]) || HasLost(ranked_[index])) continue;
      ++count;
      if (pending_.try_emplace(index).second) fresh.push_back(index);
    }
    // Overlap does not add up over choices, so the search runs with traffic as if all of it were
    // hidden and as if none were. The second of these waits while the first makes their space, so
    // another arrangement's comes between them.
    for (double weight : {kOverlapLoss, 1.0}) {
      if (weight < 1 && !planners_.options().cluster.device.overlaps_traffic()) continue;
      for (size_t each : fresh) {
        pending_.at(each).emplace_back(
            pool_, [this, each, weight, deadline = deadline_](std::stop_token stop) {
              return Propose(ranked_[each].arrangement, weight, deadline.Or(std::move(stop)));
            });
      }
    }
  }

  absl::StatusOr<std::vector<Candidate>> Propose(const Arrangement& arrangement, double weight,
                                                 Deadline deadline) const {
    ASSIGN_OR_RETURN(ArrangementPlanner* const planner, planners_.PlannerOf(arrangement));
    if (planner == nullptr) return std::vector<Candidate>();
    return planner->Propose({.traffic_weight = weight}, budget_, std::move(deadline),
                            [this](const Candidate& candidate) { return IsInReach(candidate); });
  }

  void Count(const RoughCost& rough) {
    if (rough.arrangement.row_shares.empty()) {
      promising_ += !planners_.IsPlain(rough.arrangement);
      least_tried_bytes_ = std::min(least_tried_bytes_, rough.least_bytes);
    } else {
      ++unequal_;
    }
  }

  absl::Status Collect(const RoughCost& rough, std::deque<PendingSearch>& searches) {
    Count(rough);
    SearchedArrangement searched{rough.arrangement, rough.seconds};
    for (PendingSearch& search : searches) {
      if (searched.abandoned &&
          searched.abandoned->seconds() > kTuning.hopeless_slowdown * best_seconds_)
        break;
      // No choice hides more of its traffic than the first weight assumes.
      const std::optional<Candidate>& first = searched.shown();
      if (first && first->planner->AvoidableTrafficSeconds(*first) <
                       kTuning.equal_time_share * first->seconds())
        break;
      ASSIGN_OR_RETURN(const std::vector<Candidate> tries, search.Get());
      for (const Candidate& candidate : tries) {
        Offer(candidate, budget_, searched.best);
        if (IsInReach(candidate)) continue;
        if (!searched.abandoned || candidate.seconds() < searched.abandoned->seconds())
          searched.abandoned = candidate;
        break;
      }
    }
    if (IsFaster(searched.best, results_.best)) {
      results_.best = searched.best;
      best_seconds_ = searched.best->seconds();
    }
    ASSIGN_OR_RETURN(const ArrangementPlanner* const planner,
                     planners_.PlannerOf(rough.arrangement));
    if (planner != nullptr) results_.arrangements.push_back(std::move(searched));
    return absl::OkStatus();
  }

  ArrangementPlanners& planners_;
  const int64_t budget_;
  Deadline& deadline_;
  SpeculativePool& pool_;
  const ArrangementResults& roomier_;
  std::vector<RoughCost> ranked_;
  const double least_rough_seconds_;
  ArrangementResults results_;
  int promising_ = 0, unequal_ = 0;
  double least_tried_bytes_ = kInfinity;                 // By the rough costs.
  std::atomic<double> best_seconds_ = kInfinity;         // Those of the best so far.
  std::map<size_t, std::deque<PendingSearch>> pending_;  // By rank. They use all of the above.
};

}  // namespace

bool ArrangementPlanners::IsPlain(const Arrangement& arrangement) const {
  const bool is_one_mesh =
      arrangement.meshes == 1 && arrangement.devices() == options().cluster.devices();
  return (is_one_mesh || options().residence) && arrangement.row_shares.empty() &&
         arrangement.micro_batches == std::max(workload_.micro_batches(), 1);
}

absl::StatusOr<ArrangementPlanner*> ArrangementPlanners::PlannerOf(const Arrangement& arrangement) {
  const auto& planner =
      planners_.Get(arrangement, [&] { return ArrangementPlanner::Make(workload_, arrangement); });
  if (planner.ok()) return planner->get();
  if (IsPlain(arrangement)) return planner.status();
  return nullptr;
}

absl::StatusOr<ArrangementResults> SearchArrangements(ArrangementPlanners& planners, int64_t budget,
                                                      Deadline& deadline, SpeculativePool& pool,
                                                      const SearchObserver& observe,
                                                      const ArrangementResults& roomier) {
  return ArrangementSearch(planners, budget, deadline, pool, roomier).Run(observe);
}

}  // namespace meshplan

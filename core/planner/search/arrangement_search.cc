#include "core/planner/search/arrangement_search.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <deque>
#include <functional>
#include <map>
#include <utility>

#include "core/base/status.h"

namespace meshplan {
namespace {

// How long a search tries other budgets, unless it falls behind the best.
enum class Until { kItFits, kItFills };

class ArrangementSearch {
 public:
  ArrangementSearch(ArrangementPlanners& planners, std::vector<RoughCost> roughs, int64_t budget,
                    Deadline& deadline, SpeculativePool& pool, const ArrangementResults& roomier)
      : planners_(planners),
        budget_(budget),
        deadline_(deadline),
        pool_(pool),
        roomier_(roomier),
        ranked_(std::move(roughs)),
        least_rough_seconds_(std::ranges::min(ranked_, {}, &RoughCost::seconds).seconds) {
    std::ranges::stable_sort(ranked_, {}, [&](const RoughCost& rough) {
      return HasWon(rough.arrangement) ? -1 : IsEarly(rough) ? 0 : rough.seconds;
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
      Count(ranked_[index]);
      SearchedArrangement searched{ranked_[index].arrangement, ranked_[index].seconds};
      RETURN_IF_ERROR(Collect(pending_.at(index), Until::kItFits, searched, observe));
      ASSIGN_OR_RETURN(const ArrangementPlanner* planner,
                       planners_.PlannerOf(searched.arrangement));
      if (planner != nullptr) arrangements.push_back(std::move(searched));
    }
    pending_.clear();
    RETURN_IF_ERROR(SearchAgain(observe));
    deadline_.Check();  // The searches have only copies of it.
    const double limit = best_seconds_ * (1 + kTuning.equal_time_share);
    for (const SearchedArrangement& other : arrangements) {
      if (other.best && other.best->seconds() < limit && StagesOf(*other.best) < StagesOf(*best))
        best = other.best;
    }
    return std::move(results_);
  }

 private:
  using Proposals = absl::StatusOr<std::vector<Candidate>>;  // Of one arrangement at one weight.
  using PendingSearch = SpeculativePool::Task<Proposals>;

  bool IsEarly(const RoughCost& rough) const {
    return planners_.IsPlain(rough.arrangement) &&
           rough.seconds <= kTuning.plain_rough_time_error * least_rough_seconds_;
  }

  bool HasWon(const Arrangement& arrangement) const {
    return roomier_.best && roomier_.best->planner->arrangement() == arrangement;
  }

  // Its result in more memory, if even that does not beat the best so far.
  const SearchedArrangement* HasLost(const RoughCost& rough) const {
    const SearchedArrangement* found = roomier_.Find(rough.arrangement);
    if (found == nullptr) return nullptr;
    const bool could_win = found->shown() ? IsInReach(*found->shown(), budget_, best_seconds_)
                                          : !results_.best.has_value();
    return could_win ? nullptr : found;
  }

  bool IsWanted(const RoughCost& rough) const {
    if (HasWon(rough.arrangement)) return true;
    // Results in a little more memory say more than the rough costs, unless it cost much time.
    if (roomier_.best && best_seconds_ < kTuning.comparable_slowdown * roomier_.best->seconds())
      return roomier_.Find(rough.arrangement) != nullptr;
    if (rough.least_bytes > kTuning.rough_memory_error * budget_) return false;
    if (planners_.IsPlain(rough.arrangement)) return !results_.best || IsEarly(rough);
    // These have a count of their own, since a model may turn out to run in none of them.
    if (!rough.arrangement.row_shares.empty())
      return unequal_ < kTuning.max_with_unequal_rows && IsPromising(rough);
    if (promising_ < kTuning.max_promising && IsPromising(rough)) return true;
    // The rough memory has been too low for all so far, so only a much lower one is worth a try.
    return !results_.best && promising_ > 0 && std::isfinite(rough.seconds) &&
           rough.least_bytes < kTuning.retry_memory_share * least_tried_bytes_;
  }

  bool IsPromising(const RoughCost& rough) const {
    if (std::isinf(rough.seconds)) return false;
    const auto& [arrangements, best] = results_;
    int alike = 0;
    // Of those that did about as well as the best, scaled to its time. If they all did much worse
    // than their rough times, others still need not.
    double worst_rough_seconds = best ? best->seconds() / kTuning.much_slower : 0;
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

  // Of this arrangement, and of those that look as if they will follow. An early search has a
  // slower plan to beat than it will have in its turn, so it only makes more tries than are needed.
  void StartSearches(size_t index) {
    // Overlap does not add up over choices, so traffic first counts as if all of it were hidden.
    const double weight = planners_.options().cluster.device.overlaps_traffic() ? kOverlapLoss : 1;
    // Few others will be wanted once the winner in more memory has a result. Otherwise a thread
    // that ends before this search does needs another.
    const int most = HasWon(ranked_[index].arrangement) ? 1 : 2 * pool_.threads() - 1;
    for (int count = 0; index < ranked_.size() && count < most; ++index) {
      if (!IsWanted(ranked_[index]) || HasLost(ranked_[index])) continue;
      ++count;
      const Arrangement& arrangement = ranked_[index].arrangement;
      const SearchedArrangement* known = roomier_.Find(arrangement);
      pending_.try_emplace(
          index, pool_,
          Proposing(arrangement, weight, Until::kItFits, known ? known->shown() : std::nullopt));
    }
  }

  // Only now is it known which arrangements are worth more tries: those that could win if they used
  // up the budget, or if a search counted their traffic in full.
  absl::Status SearchAgain(const SearchObserver& observe) {
    struct Chance {
      SearchedArrangement* searched;
      std::optional<Candidate> earlier;
    };
    std::multimap<double, Chance> by_least_seconds;
    for (SearchedArrangement& searched : results_.arrangements) {
      const std::optional<Candidate>& first = searched.shown();
      if (!first) continue;
      const bool is_plainer = results_.best && StagesOf(*first) < StagesOf(*results_.best);
      const double least = LeastSeconds(*first, budget_);
      if (searched.best && IsInReach(*first, budget_, first->seconds())) {
        const double lead = is_plainer ? -kTuning.equal_time_share : kTuning.significant_share;
        by_least_seconds.emplace(least * (1 + lead), Chance{&searched, first});
      }
      if (first->approach.traffic_weight == 1 || roomier_.Find(searched.arrangement)) continue;
      const double avoidable = first->planner->AvoidableTrafficSeconds(*first);
      by_least_seconds.emplace((least - avoidable) * (1 + kTuning.equal_time_share),
                               Chance{&searched});
    }
    std::deque<PendingSearch> searches;
    for (const auto& [least, chance] : by_least_seconds) {
      if (least >= best_seconds_) break;
      searches.emplace_back(
          pool_, Proposing(chance.searched->arrangement, 1, Until::kItFills, chance.earlier));
    }
    for (const auto& [least, chance] : by_least_seconds) {
      if (least >= best_seconds_ || deadline_.CheckOptional()) break;
      RETURN_IF_ERROR(Collect(searches.front(), Until::kItFills, *chance.searched, observe));
      searches.pop_front();
    }
    return absl::OkStatus();
  }

  bool GoesOn(const Candidate& candidate, Until until) const {
    if (!candidate.Fits(budget_)) return IsInReach(candidate, budget_, best_seconds_);
    return until == Until::kItFills &&
           IsInReach(candidate, budget_, std::min<double>(best_seconds_, candidate.seconds()));
  }

  // It goes on from an earlier result, and then with that one's weight.
  std::function<Proposals(std::stop_token)> Proposing(
      const Arrangement& arrangement, double weight, Until until,
      const std::optional<Candidate>& earlier) const {
    Approach approach = earlier ? earlier->approach : Approach{.traffic_weight = weight};
    approach.spare_bytes =
        HasWon(arrangement) ? roomier_.best->approach.spare_bytes : std::vector<int64_t>();
    return [=, this, deadline = deadline_](std::stop_token stop) -> Proposals {
      ASSIGN_OR_RETURN(ArrangementPlanner* const planner, planners_.PlannerOf(arrangement));
      if (planner == nullptr) return std::vector<Candidate>();
      return planner->Propose(
          approach, budget_, deadline.Or(std::move(stop)),
          [&](const Candidate& candidate) { return GoesOn(candidate, until); }, earlier);
    };
  }

  void Count(const RoughCost& rough) {
    if (rough.arrangement.row_shares.empty()) {
      promising_ += !planners_.IsPlain(rough.arrangement);
      least_tried_bytes_ = std::min(least_tried_bytes_, rough.least_bytes);
    } else {
      ++unequal_;
    }
  }

  absl::Status Collect(PendingSearch& search, Until until, SearchedArrangement& searched,
                       const SearchObserver& observe) {
    ASSIGN_OR_RETURN(const std::vector<Candidate> tries, search.Get());
    for (const Candidate& candidate : tries) {
      Offer(candidate, budget_, searched.best);
      if (GoesOn(candidate, until)) continue;
      if (!searched.abandoned || candidate.seconds() < searched.abandoned->seconds())
        searched.abandoned = candidate;
      break;
    }
    std::optional<Candidate>& best = results_.best;
    if (IsFaster(searched.best, best)) {
      best = searched.best;
      best_seconds_ = best->seconds();
    }
    if (observe && best) observe({best->seconds(), best->planner->Gap(*best, best->bound)});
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
  double least_tried_bytes_ = kInfinity;          // By the rough costs.
  std::atomic<double> best_seconds_ = kInfinity;  // Those of the best so far.
  std::map<size_t, PendingSearch> pending_;       // By rank. They use all of the above.
};

}  // namespace

const SearchedArrangement* ArrangementResults::Find(const Arrangement& arrangement) const {
  const auto found =
      std::ranges::find(arrangements, arrangement, &SearchedArrangement::arrangement);
  return found == arrangements.end() ? nullptr : &*found;
}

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

absl::StatusOr<ArrangementResults> SearchArrangements(ArrangementPlanners& planners,
                                                      std::vector<RoughCost> roughs, int64_t budget,
                                                      Deadline& deadline, SpeculativePool& pool,
                                                      const SearchObserver& observe,
                                                      const ArrangementResults& roomier) {
  return ArrangementSearch(planners, std::move(roughs), budget, deadline, pool, roomier)
      .Run(observe);
}

}  // namespace meshplan

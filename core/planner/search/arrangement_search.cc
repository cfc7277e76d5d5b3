#include "core/planner/search/arrangement_search.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <deque>
#include <functional>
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
      Count(ranked_[index]);
      SearchedArrangement searched{ranked_[index].arrangement, ranked_[index].seconds};
      RETURN_IF_ERROR(Collect(pending_.at(index), searched, observe));
      ASSIGN_OR_RETURN(const ArrangementPlanner* planner,
                       planners_.PlannerOf(searched.arrangement));
      if (planner != nullptr) arrangements.push_back(std::move(searched));
    }
    pending_.clear();
    RETURN_IF_ERROR(CountTrafficInFull(observe));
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
  using Proposals = absl::StatusOr<std::vector<Candidate>>;  // Of one arrangement at one weight.
  using PendingSearch = SpeculativePool::Task<Proposals>;

  bool IsEarly(const RoughCost& rough) const {
    return planners_.IsPlain(rough.arrangement) &&
           rough.seconds <= kTuning.plain_rough_time_error * least_rough_seconds_;
  }

  bool HasWon(const RoughCost& rough) const {
    return roomier_.best && roomier_.best->planner->arrangement() == rough.arrangement;
  }

  const SearchedArrangement* InMoreMemory(const Arrangement& arrangement) const {
    const auto found =
        std::ranges::find(roomier_.arrangements, arrangement, &SearchedArrangement::arrangement);
    return found == roomier_.arrangements.end() ? nullptr : &*found;
  }

  // Its result in more memory, if even that does not beat the best so far.
  const SearchedArrangement* HasLost(const RoughCost& rough) const {
    const SearchedArrangement* found = InMoreMemory(rough.arrangement);
    if (found == nullptr) return nullptr;
    const bool could_win =
        found->shown() ? found->shown()->seconds() < best_seconds_ : !results_.best.has_value();
    return could_win ? nullptr : found;
  }

  bool IsWanted(const RoughCost& rough) const {
    if (HasWon(rough)) return true;
    // What was not worth a search in a little more memory is none now.
    if (roomier_.best && results_.best && !InMoreMemory(rough.arrangement)) return false;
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

  // Of this arrangement, and of those that look as if they will follow. An early search has a
  // slower plan to beat than it will have in its turn, so it only makes more tries than are needed.
  void StartSearches(size_t index) {
    // Overlap does not add up over choices, so traffic first counts as if all of it were hidden.
    const double weight = planners_.options().cluster.device.overlaps_traffic() ? kOverlapLoss : 1;
    // Few others will be wanted once the winner in more memory has a result. Otherwise a thread
    // that ends before this search does needs another.
    const int most = HasWon(ranked_[index]) ? 1 : 2 * pool_.threads() - 1;
    for (int count = 0; index < ranked_.size() && count < most; ++index) {
      if (!IsWanted(ranked_[index]) || HasLost(ranked_[index])) continue;
      ++count;
      pending_.try_emplace(index, pool_, Proposing(ranked_[index].arrangement, weight));
    }
  }

  // Searches again as if no traffic were hidden, where what shows of it decides whether the
  // arrangement wins.
  absl::Status CountTrafficInFull(const SearchObserver& observe) {
    std::multimap<double, SearchedArrangement*> by_least_seconds;
    for (SearchedArrangement& searched : results_.arrangements) {
      const std::optional<Candidate>& first = searched.shown();
      if (!first || first->approach.traffic_weight == 1 || InMoreMemory(searched.arrangement))
        continue;
      const double least = first->seconds() - first->planner->AvoidableTrafficSeconds(*first);
      by_least_seconds.emplace(least, &searched);
    }
    const auto could_win = [&](double least) {
      return least < best_seconds_ * (1 - kTuning.equal_time_share);
    };
    std::deque<PendingSearch> searches;
    for (const auto& [least, searched] : by_least_seconds) {
      if (could_win(least)) searches.emplace_back(pool_, Proposing(searched->arrangement, 1));
    }
    for (const auto& [least, searched] : by_least_seconds) {
      if (!could_win(least) || deadline_.CheckOptional()) break;
      RETURN_IF_ERROR(Collect(searches.front(), *searched, observe));
      searches.pop_front();
    }
    return absl::OkStatus();
  }

  // With a result in more memory, it takes that one's weight.
  std::function<Proposals(std::stop_token)> Proposing(const Arrangement& arrangement,
                                                      double weight) const {
    const SearchedArrangement* known = InMoreMemory(arrangement);
    const std::optional<Candidate> earlier = known ? known->shown() : std::nullopt;
    const Approach approach = earlier ? earlier->approach : Approach{.traffic_weight = weight};
    return [=, this, deadline = deadline_](std::stop_token stop) -> Proposals {
      ASSIGN_OR_RETURN(ArrangementPlanner* const planner, planners_.PlannerOf(arrangement));
      if (planner == nullptr) return std::vector<Candidate>();
      return planner->Propose(
          approach, budget_, deadline.Or(std::move(stop)),
          [this](const Candidate& candidate) {
            return IsInReach(candidate, budget_, best_seconds_);
          },
          earlier);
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

  absl::Status Collect(PendingSearch& search, SearchedArrangement& searched,
                       const SearchObserver& observe) {
    ASSIGN_OR_RETURN(const std::vector<Candidate> tries, search.Get());
    for (const Candidate& candidate : tries) {
      Offer(candidate, budget_, searched.best);
      if (IsInReach(candidate, budget_, best_seconds_)) continue;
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

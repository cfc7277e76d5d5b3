#include "core/planner/standard/target_search.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "core/base/status.h"
#include "core/plan/infeasible.h"
#include "core/planner/constraints/targets.h"
#include "core/planner/search/rough_costs.h"

namespace meshplan {
namespace {

class TargetSearch {
 public:
  TargetSearch(const Workload& workload, StandardPlanner& standard, int64_t budget,
               Deadline& deadline)
      : workload_(workload), standard_(standard), budget_(budget), deadline_(deadline) {}

  absl::StatusOr<StandardLayout> Run() && {
    std::vector<RoughCost> roughs = RoughCostModel(workload_).Estimate(budget_), lean = roughs;
    std::ranges::stable_sort(roughs, {}, &RoughCost::seconds);
    int tried = 0;
    for (const RoughCost& rough : roughs) {
      if (rough.seconds >= seconds_ || tried == kTuning.max_fast_targets) break;
      tried += Try(rough.arrangement);
    }
    if (best_) return *best_;

    // These do not depend on the budget, so the smallest of them is one that succeeds.
    std::ranges::stable_sort(lean, {}, &RoughCost::least_bytes);
    smallest_.reset();
    tried = 0;
    for (const RoughCost& rough : lean) {
      if (tried < kTuning.max_small_targets) tried += Try(rough.arrangement);
    }
    if (best_) return *best_;
    if (deadline_.passed())
      return absl::DeadlineExceededError(
          "time_limit passed before the search found a layout that fits");
    if (smallest_) return Infeasible(workload_.options(), budget_, *smallest_);
    return Invalid("target: that stack has no layout for this model and a batch of ",
                   workload_.whole().rows.count, " rows on ", workload_.options().cluster.devices(),
                   " devices");
  }

 private:
  // Returns whether the target can run it at all.
  bool Try(const Arrangement& arrangement) {
    const PlanOptions& options = workload_.options();
    bool runs = false;
    for (StandardLayout& layout : TargetLayouts(options, workload_.whole().model, arrangement,
                                                workload_.whole().rows.count)) {
      // Megatron's selective mode gains nothing beside its fused attention, and what torchtitan's
      // saves is up to its own model code.
      for (auto mode : {StandardLayout::Recompute::kNone, StandardLayout::Recompute::kFull}) {
        if (deadline_.Check()) return runs;
        layout.recompute = mode;
        const absl::StatusOr<Candidate> found = standard_.Estimate(layout);
        if (!found.ok()) break;
        runs = true;
        smallest_ = std::min(smallest_.value_or(found->peak_bytes()), found->peak_bytes());
        if (found->seconds() > seconds_ * (1 - kTuning.significant_share)) break;
        if (found->peak_bytes() > budget_) continue;
        best_ = layout;
        seconds_ = found->seconds();
        break;
      }
    }
    return runs;
  }

  const Workload& workload_;
  StandardPlanner& standard_;
  const int64_t budget_;
  Deadline& deadline_;
  std::optional<StandardLayout> best_;
  double seconds_ = kInfinity;
  std::optional<int64_t> smallest_;
};

}  // namespace

absl::StatusOr<StandardLayout> SearchTarget(const Workload& workload, StandardPlanner& standard,
                                            int64_t budget, Deadline& deadline) {
  return TargetSearch(workload, standard, budget, deadline).Run();
}

}  // namespace meshplan

// A candidate is a full set of choices for one arrangement. It can become a plan once it has been
// replayed and fits.

#ifndef MESHPLAN_CORE_PLANNER_JOINT_CANDIDATE_H_
#define MESHPLAN_CORE_PLANNER_JOINT_CANDIDATE_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "core/base/tuning.h"
#include "core/lowering/layout.h"
#include "core/plan/plan.h"
#include "core/program/region.h"
#include "core/solver/pipeline.h"
#include "core/solver/search.h"

namespace meshplan {

class ArrangementPlanner;

// What is fixed before a solution is searched.
struct Approach {
  double traffic_weight = 1;                   // What a second of parameter traffic counts as.
  const PipelineSchedule* schedule = nullptr;  // Left out, the first that the options give.
  Overlap overlap;
  // Empty, or by mesh of a pipeline: by how much its own budget is above the one that is given.
  std::vector<int64_t> spare_bytes;
};

// One way to run a model in one arrangement.
struct Candidate {
  ArrangementPlanner* planner = nullptr;  // That of the arrangement.
  Solution solution;
  // If set, these stand in place of the solution's keep modes.
  std::optional<Checkpoints> checkpoints;
  std::vector<int> cuts;  // As in a layout.
  Approach approach;
  bool joins_layers = false;  // Each layer's segments run as one.
  double bound = 0;           // Of the search that found the solution.
  double price = kInfinity;   // What that search would gain with a further byte, if it knows.
  bool is_free = false;       // It would choose the same in any larger budget.
  // That search as it then stood, so that one for a nearby budget need not start over. A pipeline
  // has the second.
  std::shared_ptr<const Search> search;
  std::shared_ptr<const PipelineSearch> pipeline_search;
  std::vector<double> estimated_peaks;  // By mesh of a pipeline.

  // Once it is evaluated.
  const Prediction* replayed = nullptr;
  int64_t host_excess_bytes = 0;  // By how much it offloads more than the host can hold.
  int64_t extra_bytes = 0;        // Of its peak, what meshes with larger budgets have room for.

  int64_t peak_bytes() const { return replayed->peak.total() - extra_bytes; }
  double seconds() const { return replayed->step.total(); }
  bool Fits(int64_t budget) const { return peak_bytes() <= budget && host_excess_bytes == 0; }
};

// By more than rounding, so that this does not favour a more complex plan.
inline bool CanBeat(double seconds, const std::optional<Candidate>& best) {
  return !best || seconds < best->seconds() * (1 - kTuning.significant_share);
}

inline bool IsFaster(const std::optional<Candidate>& a, const std::optional<Candidate>& b) {
  return a && CanBeat(a->seconds(), b);
}

inline bool IsSmaller(const Candidate& a, const Candidate& b) {
  return std::tuple(a.host_excess_bytes, a.peak_bytes(), a.seconds()) <
         std::tuple(b.host_excess_bytes, b.peak_bytes(), b.seconds());
}

// What it would take at best if it used up the budget.
inline double LeastSeconds(const Candidate& candidate, int64_t budget) {
  const double usual = kTuning.time_per_memory * candidate.seconds() / candidate.peak_bytes();
  return candidate.seconds() -
         std::min(candidate.price, usual) * std::max<int64_t>(budget - candidate.peak_bytes(), 0);
}

// Whether another try after this one is worth its replay: only more memory could make it faster.
inline bool IsInReach(const Candidate& candidate, int64_t budget, double best_seconds) {
  return LeastSeconds(candidate, budget) < best_seconds * (1 - kTuning.significant_share);
}

// Replaces `best` if the candidate fits and is faster.
inline void Offer(const Candidate& candidate, int64_t budget, std::optional<Candidate>& best) {
  if (candidate.Fits(budget) && CanBeat(candidate.seconds(), best)) best = candidate;
}

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_JOINT_CANDIDATE_H_

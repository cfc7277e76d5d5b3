#include "core/planner/free_search.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "core/graph/status.h"
#include "core/planner/layout_tape.h"
#include "core/planner/mesh_planner.h"
#include "core/planner/outlook.h"

namespace meshplan {
namespace {

using Candidate = MeshPlanner::Candidate;
using Guess = Outlook::Guess;

constexpr int kMaxDescents = 32;
constexpr std::string_view kMinBudgetPayload = "meshplan/min_memory_budget";
// Besides the plain arrangements, so many are searched, and at most so many of one mesh.
constexpr int kMaxPromising = 8, kMaxAlike = 3;
// By these factors a guess may be too high, beside that of another arrangement.
constexpr double kGuessError = 1.05, kPlainError = 1.5;

struct Entrant : MeshPlanner::Race {
  Arrangement arrangement;
  double guessed_seconds = 0;

  const std::optional<Candidate>& shown() const { return best ? best : outrun; }
};

bool IsFaster(const std::optional<Candidate>& a, const std::optional<Candidate>& b) {
  return a && (!b || a->seconds() < b->seconds() * (1 - kSignificant));
}

std::string WhyItLost(const TimeByKind& loser, const TimeByKind& winner) {
  const std::pair<double, std::string_view> excesses[] = {
      {loser.compute_seconds - winner.compute_seconds, "in kernels"},
      {loser.recompute_seconds - winner.recompute_seconds, "to recompute"},
      {loser.collective_seconds - winner.collective_seconds, "in collectives on activations"},
      {loser.parameter_traffic_seconds - winner.parameter_traffic_seconds, "in parameter traffic"},
      {loser.optimizer_seconds - winner.optimizer_seconds, "in the optimizer"},
      {loser.offload_seconds - winner.offload_seconds, "to offload"},
      {loser.pipeline_seconds - winner.pipeline_seconds, "waiting in the pipeline"}};
  if (loser.total() < winner.total() * (1 + kSignificant)) return "no faster";
  const auto& [seconds, where] = *std::ranges::max_element(excesses);
  return absl::StrFormat("%.3g s more %s", seconds, where);
}

class FreeSearch {
 public:
  FreeSearch(Workload& workload, Deadline& deadline)
      : workload_(workload),
        options_(workload.options()),
        deadline_(deadline),
        outlook_(workload) {}

  absl::StatusOr<Plan> Run(int64_t budget, const SearchObserver& observe) {
    std::vector<Entrant> entrants;
    ASSIGN_OR_RETURN(std::optional<Candidate> best, Jointly(budget, observe, entrants));
    if (best) {
      RETURN_IF_ERROR(RefineLeaders(budget, entrants, best));
    } else if (!deadline_.Check()) {
      ASSIGN_OR_RETURN(best, WithFreeRegions(budget));
    }
    if (!best || best->peak_bytes() > budget) {
      if (!deadline_.passed()) return Infeasible(options_, budget, best->peak_bytes());
      return absl::DeadlineExceededError(
          "time_limit passed before the search found a plan that fits");
    }
    RETURN_IF_ERROR(best->planner->JoinLayers(budget, *best));
    Plan plan = best->planner->MakePlan(*best, budget);
    std::ranges::stable_sort(entrants, {}, [](const Entrant& e) {
      return e.shown() ? e.shown()->seconds() : kInfinity;
    });
    for (const Entrant& entrant : entrants) {
      if (entrant.arrangement == best->planner->arrangement()) continue;
      const std::optional<Candidate>& own = entrant.shown();
      plan.runners_up.push_back(
          own ? RunnerUp{entrant.arrangement, own->seconds(), own->peak_bytes(),
                         WhyItLost(own->replayed->step, plan.step)}
              : RunnerUp{.arrangement = entrant.arrangement, .reason = "does not fit"});
    }
    return plan;
  }

  absl::StatusOr<std::optional<double>> Seconds(int64_t budget) {
    std::vector<Entrant> entrants;
    ASSIGN_OR_RETURN(std::optional<Candidate> best, Jointly(budget, {}, entrants));
    if (!best) return std::nullopt;
    RETURN_IF_ERROR(RefineLeaders(budget, entrants, best));
    RETURN_IF_ERROR(best->planner->JoinLayers(budget, *best));
    return best->seconds();
  }

 private:
  // It has no pipeline, and accumulates only if it must. These get the benefit of the doubt, since
  // the outlook knows little about odd models.
  bool IsPlain(const Arrangement& arrangement) const {
    return arrangement.meshes == 1 &&
           arrangement.micro_batches == std::max(options_.micro_batches, 1);
  }

  // Null if the model cannot run in an arrangement that nobody asked for.
  absl::StatusOr<MeshPlanner*> PlannerOf(const Arrangement& arrangement) {
    for (const auto& planner : planners_) {
      if (planner->arrangement() == arrangement) return planner.get();
    }
    absl::StatusOr<std::unique_ptr<MeshPlanner>> planner =
        MeshPlanner::Make(workload_, arrangement);
    if (planner.ok()) return planners_.emplace_back(*std::move(planner)).get();
    if (IsPlain(arrangement)) return planner.status();
    return nullptr;
  }

  // By the joint search: in the plain arrangements that are not far behind, then in others for as
  // long as they promise more. The remaining plain ones are the last resort.
  absl::StatusOr<std::optional<Candidate>> Jointly(int64_t budget, const SearchObserver& observe,
                                                   std::vector<Entrant>& entrants) {
    std::vector<Guess> guesses = outlook_.Guesses(budget);
    const double fastest = std::ranges::min(guesses, {}, &Guess::seconds).seconds;
    const auto is_early = [&](const Guess& guess) {
      return IsPlain(guess.arrangement) && guess.seconds <= kPlainError * fastest;
    };
    std::ranges::stable_sort(
        guesses, {}, [&](const Guess& guess) { return is_early(guess) ? 0 : guess.seconds; });
    std::optional<Candidate> best;
    int promising = 0;
    for (const Guess& guess : guesses) {
      if (guess.least_bytes > 2.0 * budget) continue;
      if (!IsPlain(guess.arrangement)) {
        if (promising == kMaxPromising || !IsPromising(guess, best, entrants)) continue;
        ++promising;
      } else if (best && !is_early(guess)) {
        continue;
      }
      if (deadline_.Check()) break;
      ASSIGN_OR_RETURN(MeshPlanner* const planner, PlannerOf(guess.arrangement));
      if (planner == nullptr) continue;
      Entrant& entrant = entrants.emplace_back(
          MeshPlanner::Race{best ? best->seconds() : kInfinity}, guess.arrangement, guess.seconds);
      RETURN_IF_ERROR(planner->Improve(budget, deadline_, entrant));
      if (IsFaster(entrant.best, best)) best = entrant.best;
      if (observe && best) observe({best->seconds(), best->planner->Gap(*best, best->bound)});
    }
    return best;
  }

  static bool IsPromising(const Guess& guess, const std::optional<Candidate>& best,
                          const std::vector<Entrant>& entrants) {
    if (std::isinf(guess.seconds)) return false;
    int alike = 0;
    double worst_guess = 0;  // Of those that did about as well as the best, scaled to its time.
    for (const Entrant& entrant : entrants) {
      const std::optional<Candidate>& own = entrant.shown();
      if (best && own && own->seconds() < 1.25 * best->seconds()) {
        worst_guess =
            std::max(worst_guess, entrant.guessed_seconds * best->seconds() / own->seconds());
      }
      if (entrant.arrangement.mesh != guess.arrangement.mesh) continue;
      alike += entrant.arrangement.micro_batches > 1;
      // Without a pipeline, more micro-batches only save memory, and so cannot help where none is
      // short.
      if (own && own->is_free &&
          entrant.arrangement.micro_batches < guess.arrangement.micro_batches)
        return false;
    }
    return alike < kMaxAlike && (!best || guess.seconds < worst_guess * kGuessError);
  }

  // Free regions take long, so only the winner gets them, and the best plain arrangement.
  absl::Status RefineLeaders(int64_t budget, std::vector<Entrant>& entrants,
                             std::optional<Candidate>& best) {
    Entrant *winner = nullptr, *plain = nullptr;
    for (Entrant& entrant : entrants) {
      if (entrant.arrangement == best->planner->arrangement()) winner = &entrant;
      if (IsPlain(entrant.arrangement) &&
          IsFaster(entrant.best, plain ? plain->best : std::nullopt))
        plain = &entrant;
    }
    RETURN_IF_ERROR(best->planner->Refine(budget, deadline_, winner->best));
    best = winner->best;
    if (!plain || IsPlain(winner->arrangement) ||
        plain->best->seconds() - plain->best->replayed->step.recompute_seconds / 2 >
            best->seconds()) {
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(plain->best->planner->Refine(budget, deadline_, plain->best));
    if (IsFaster(plain->best, best)) best = plain->best;
    return absl::OkStatus();
  }

  // Only free regions can still meet the budget. They are not tried below the smallest, so that it
  // is the very limit of what is refused.
  absl::StatusOr<Candidate> WithFreeRegions(int64_t budget) {
    ASSIGN_OR_RETURN(const std::vector<MeshPlanner*> planners, Leanest());
    ASSIGN_OR_RETURN(Candidate best, Smallest(budget, planners));
    if (best.peak_bytes() > budget) return best;
    for (MeshPlanner* planner : planners) {
      std::optional<Candidate> found;
      RETURN_IF_ERROR(planner->Refine(budget, deadline_, found));
      if (found && found->seconds() < best.seconds()) best = *std::move(found);
    }
    return best;
  }

  // For each mesh without a pipeline, the fewest micro-batches that need about its least memory.
  absl::StatusOr<std::vector<MeshPlanner*>> Leanest() {
    const std::vector<Guess> guesses = outlook_.Guesses(0);
    std::vector<MeshPlanner*> planners;
    for (const Guess& plain : guesses) {
      if (!IsPlain(plain.arrangement)) continue;
      const Guess* leanest = &plain;
      for (const Guess& guess : guesses) {
        if (guess.arrangement.mesh == plain.arrangement.mesh &&
            guess.least_bytes < 0.95 * leanest->least_bytes)
          leanest = &guess;
      }
      for (const Guess* guess : {&plain, leanest}) {
        if (guess->least_bytes > 2 * leanest->least_bytes) continue;
        ASSIGN_OR_RETURN(MeshPlanner * planner, PlannerOf(guess->arrangement));
        if (planner == nullptr) {
          ASSIGN_OR_RETURN(planner, PlannerOf(plain.arrangement));
        }
        if (!absl::c_linear_search(planners, planner)) planners.push_back(planner);
      }
    }
    return planners;
  }

  // It descends by the same steps for every budget, and stops at the first that meets it. Else it
  // ends so small that `Jointly` finds nothing for one byte less.
  absl::StatusOr<Candidate> Smallest(int64_t budget, const std::vector<MeshPlanner*>& planners) {
    std::optional<Candidate> smallest;
    int64_t host_bytes = std::numeric_limits<int64_t>::max();
    for (MeshPlanner* planner : planners) {
      ASSIGN_OR_RETURN(Candidate candidate, planner->Smallest());
      host_bytes = std::min(host_bytes, candidate.replayed->host_bytes);
      if (candidate.replayed->host_bytes > HostBudget(options_.cluster)) continue;
      if (!smallest || candidate.peak_bytes() < smallest->peak_bytes()) smallest = candidate;
    }
    if (!smallest) {
      return Invalid("the pins offload at least ", host_bytes,
                     " bytes from each device, but host_memory has ", HostBudget(options_.cluster),
                     " for each");
    }
    // Half the time is left, so that a refusal comes in time, and so does the plan that it names.
    for (int descent = 0; descent < kMaxDescents && !deadline_.IsHalfGone(); ++descent) {
      const int64_t peak = smallest->peak_bytes();
      if (peak <= budget) break;
      std::optional<Candidate> other;
      RETURN_IF_ERROR(smallest->planner->Refine(peak - peak / 50 - 1, deadline_, other));
      if (!other) break;
      smallest = std::move(other);
    }
    // `Jointly` uses up its budget, so the steps down start long. It is not quite monotonic, so
    // the last step asks for the peak itself.
    for (int descent = 0, step = 0; descent < kMaxDescents && step < 4; ++descent) {
      const int64_t peak = smallest->peak_bytes();
      if (peak <= budget) break;
      const int64_t steps[] = {peak / 50, peak / 500, 1, 0};
      std::vector<Entrant> entrants;
      ASSIGN_OR_RETURN(std::optional<Candidate> other, Jointly(peak - steps[step], {}, entrants));
      if (other && other->peak_bytes() < peak) {
        smallest = std::move(other);
        step = std::min(step, 2);
      } else {
        ++step;
      }
    }
    return *std::move(smallest);
  }

  Workload& workload_;
  const PlanOptions& options_;
  Deadline& deadline_;
  const Outlook outlook_;
  std::vector<std::unique_ptr<MeshPlanner>> planners_;  // Candidates point to them.
};

}  // namespace

absl::StatusOr<Plan> SearchFreely(Workload& workload, int64_t budget, Deadline& deadline,
                                  const SearchObserver& observe) {
  return FreeSearch(workload, deadline).Run(budget, observe);
}

absl::StatusOr<std::optional<double>> FreeSeconds(Workload& workload, int64_t budget,
                                                  Deadline& deadline) {
  return FreeSearch(workload, deadline).Seconds(budget);
}

absl::Status Infeasible(const PlanOptions& options, int64_t budget, int64_t smallest) {
  std::string message =
      absl::StrFormat("no plan fits in %d bytes; the smallest memory_budget that fits is %d bytes",
                      budget, smallest);
  if (!options.pins.empty()) {
    absl::StrAppend(&message, ", with the pins ",
                    absl::StrJoin(options.pins, ", ", [](std::string* out, const Pin& pin) {
                      out->append(Quoted(pin.pattern));
                    }));
  }
  absl::Status status = absl::FailedPreconditionError(message);
  status.SetPayload(kMinBudgetPayload, absl::Cord(absl::StrCat(smallest)));
  return status;
}

std::optional<int64_t> MinMemoryBudget(const absl::Status& status) {
  const std::optional<absl::Cord> payload = status.GetPayload(kMinBudgetPayload);
  int64_t budget = 0;
  if (payload && absl::SimpleAtoi(std::string(*payload), &budget)) return budget;
  return std::nullopt;
}

}  // namespace meshplan

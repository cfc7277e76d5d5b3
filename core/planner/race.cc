#include "core/planner/race.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <deque>
#include <map>
#include <utility>

#include "core/graph/status.h"

namespace meshplan {
namespace {

using Guess = Outlook::Guess;

// Besides the plain arrangements, so many are searched, and at most so many of one mesh.
constexpr int kMaxPromising = 8, kMaxAlike = 3;
// By these factors a guess may be too high, beside that of another arrangement.
constexpr double kGuessError = 1.05, kPlainError = 1.5;

class Racer {
 public:
  Racer(Field& field, int64_t budget, Deadline& deadline, Lookahead& lookahead)
      : field_(field),
        budget_(budget),
        deadline_(deadline),
        lookahead_(lookahead),
        guesses_(field.outlook().Guesses(budget)),
        fastest_guess_(std::ranges::min(guesses_, {}, &Guess::seconds).seconds) {
    std::ranges::stable_sort(
        guesses_, {}, [&](const Guess& guess) { return IsEarly(guess) ? 0 : guess.seconds; });
  }

  absl::StatusOr<Standings> Run(const SearchObserver& observe) && {
    auto& [entrants, best] = standings_;
    for (size_t index = 0; index < guesses_.size(); heats_.erase(index++)) {
      if (!IsWanted(guesses_[index])) continue;
      if (deadline_.Check()) break;
      StartHeats(index);
      RETURN_IF_ERROR(Enter(guesses_[index], heats_.at(index)));
      if (observe && best) observe({best->seconds(), best->planner->Gap(*best, best->bound)});
    }
    deadline_.Check();  // The heats have only copies of it.
    return std::move(standings_);
  }

 private:
  // One search of one arrangement.
  using Heat = Lookahead::Task<absl::StatusOr<std::vector<Candidate>>>;

  bool IsEarly(const Guess& guess) const {
    return field_.IsPlain(guess.arrangement) && guess.seconds <= kPlainError * fastest_guess_;
  }

  bool IsWanted(const Guess& guess) const {
    if (guess.least_bytes > 2.0 * budget_) return false;
    if (field_.IsPlain(guess.arrangement)) return !standings_.best || IsEarly(guess);
    return promising_ < kMaxPromising && IsPromising(guess);
  }

  bool IsPromising(const Guess& guess) const {
    if (std::isinf(guess.seconds)) return false;
    const auto& [entrants, best] = standings_;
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

  // Whether another try is worth its replay: only more memory could make it faster, and the time
  // seldom falls by more than a quarter of the share that memory grows.
  bool IsInReach(const Candidate& candidate) const {
    const double room = std::max(1.0 * budget_ / candidate.peak_bytes() - 1, 0.0);
    return candidate.seconds() < rival_seconds_ * (1 - kSignificant + room / 4);
  }

  // Of this arrangement, and of those that look as if they will follow. An early heat has a slower
  // rival than it will have in its turn, so it only makes more tries than are needed.
  void StartHeats(size_t index) {
    for (int count = 0; index < guesses_.size() && count < lookahead_.threads(); ++index) {
      if (!IsWanted(guesses_[index])) continue;
      ++count;
      const auto [heats, is_new] = heats_.try_emplace(index);
      if (!is_new) continue;
      // Overlap does not add up over choices, so the search runs with traffic as if all of it were
      // hidden and as if none were.
      for (double weight : {kOverlapLoss, 1.0}) {
        if (weight < 1 && !field_.options().cluster.device.overlaps_traffic()) continue;
        heats->second.emplace_back(
            lookahead_, [this, index, weight, deadline = deadline_](std::stop_token stop) {
              return Propose(guesses_[index].arrangement, weight, deadline.Or(std::move(stop)));
            });
      }
    }
  }

  absl::StatusOr<std::vector<Candidate>> Propose(const Arrangement& arrangement, double weight,
                                                 Deadline deadline) const {
    ASSIGN_OR_RETURN(MeshPlanner* const planner, field_.PlannerOf(arrangement));
    if (planner == nullptr) return std::vector<Candidate>();
    return planner->Propose(weight, budget_, std::move(deadline),
                            [this](const Candidate& candidate) { return IsInReach(candidate); });
  }

  absl::Status Enter(const Guess& guess, std::deque<Heat>& heats) {
    promising_ += !field_.IsPlain(guess.arrangement);
    Entrant entrant{guess.arrangement, guess.seconds};
    for (Heat& heat : heats) {
      if (entrant.outrun && entrant.outrun->seconds() > 1.2 * rival_seconds_) break;
      ASSIGN_OR_RETURN(const std::vector<Candidate> tries, heat.Get());
      for (const Candidate& candidate : tries) {
        Offer(candidate, budget_, entrant.best);
        if (IsInReach(candidate)) continue;
        if (!entrant.outrun || candidate.seconds() < entrant.outrun->seconds())
          entrant.outrun = candidate;
        break;
      }
    }
    if (IsFaster(entrant.best, standings_.best)) {
      standings_.best = entrant.best;
      rival_seconds_ = entrant.best->seconds();
    }
    ASSIGN_OR_RETURN(const MeshPlanner* const planner, field_.PlannerOf(guess.arrangement));
    if (planner != nullptr) standings_.entrants.push_back(std::move(entrant));
    return absl::OkStatus();
  }

  Field& field_;
  const int64_t budget_;
  Deadline& deadline_;
  Lookahead& lookahead_;
  std::vector<Guess> guesses_;
  const double fastest_guess_;
  Standings standings_;
  int promising_ = 0;
  std::atomic<double> rival_seconds_ = kInfinity;  // Those of the best so far.
  std::map<size_t, std::deque<Heat>> heats_;       // By guess. They use all of the above.
};

}  // namespace

bool Field::IsPlain(const Arrangement& arrangement) const {
  return (arrangement.meshes == 1 || options().residence) &&
         arrangement.micro_batches == std::max(workload_.micro_batches(), 1);
}

absl::StatusOr<MeshPlanner*> Field::PlannerOf(const Arrangement& arrangement) {
  const auto& planner =
      planners_.Get(arrangement, [&] { return MeshPlanner::Make(workload_, arrangement); });
  if (planner.ok()) return planner->get();
  if (IsPlain(arrangement)) return planner.status();
  return nullptr;
}

absl::StatusOr<Standings> Race(Field& field, int64_t budget, Deadline& deadline,
                               Lookahead& lookahead, const SearchObserver& observe) {
  return Racer(field, budget, deadline, lookahead).Run(observe);
}

}  // namespace meshplan

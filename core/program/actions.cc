#include "core/program/actions.h"

#include <algorithm>
#include <array>

namespace meshplan {
namespace {

constexpr int kLeastPeriods = 3;  // So that one has neither the first micro-batch nor the last.

// A stretch of a list that comes again, with later micro-batches.
struct Period {
  size_t actions = 0;
  int micro_batches = 0;
};

// The shortest from the pass at `start` on that has equally many micro-batches of every stage.
Period PeriodAt(const Actions& actions, size_t start, int64_t passes_per_micro_batch) {
  const Action& first = actions[start];
  int64_t passes = 0;
  for (size_t at = start; at < actions.size(); passes += actions[at++].is_pass()) {
    const int later = actions[at].micro_batch - first.micro_batch;
    if (actions[at].kind == first.kind && actions[at].stage == first.stage && later > 0 &&
        passes == later * passes_per_micro_batch) {
      return {at - start, later};
    }
  }
  return {};
}

}  // namespace

std::optional<int> Action::peer(int stages) const {
  const int other = kind == kForward || kind == kReceiveGradient ? stage + 1
                    : kind == kBackward || kind == kReceiveInput ? stage - 1
                                                                 : -1;
  return 0 <= other && other < stages ? std::optional(other) : std::nullopt;
}

int MeshOfStage(int stage, int meshes, bool folds) {
  return folds && stage / meshes % 2 == 1 ? meshes - 1 - stage % meshes : stage % meshes;
}

std::vector<int> StagesOfMesh(int mesh, int stages, int meshes, bool folds) {
  std::vector<int> own;
  for (int first = 0; first < stages; first += meshes)
    own.push_back(first + MeshOfStage(first + mesh, meshes, folds));
  return own;
}

Actions Numbered(Actions actions) {
  using enum Action::Kind;
  std::vector<std::array<int, kReduce + 1>> counts;  // By stage and kind.
  for (Action& action : actions) {
    if (action.stage >= counts.size()) counts.resize(action.stage + 1);
    if (action.kind != kExchange && action.kind != kWait)
      action.micro_batch = counts[action.stage][action.kind]++;
  }
  for (Action& action : actions) {
    const auto& own = counts[action.stage];
    action.is_last = action.micro_batch + 1 == own[kForward];
    action.gathers = action.kind == (own[kGather] > 0 ? kGather : kForward) && action.is_first();
    action.reduces =
        own[kReduce] > 0 ? action.kind == kReduce : action.kind == kBackward && action.is_last;
  }
  return actions;
}

int MostInFlight(const Actions& actions) {
  int count = 0, most = 0;
  for (const Action& action : actions) {
    if (action.kind == Action::kForward) most = std::max(most, ++count);
    if (action.kind == Action::kBackward) --count;
  }
  return most;
}

Actions Shortened(Actions actions, int micro_batches) {
  const int count = std::ranges::max(actions, {}, &Action::micro_batch).micro_batch + 1;
  size_t begin = actions.size() / 2;
  while (begin + 1 < actions.size() && !actions[begin].is_pass()) ++begin;
  const Period period =
      PeriodAt(actions, begin, std::ranges::count_if(actions, &Action::is_pass) / count);
  if (period.actions == 0) return actions;
  const auto repeats = [&](size_t at) {
    const Action &now = actions[at], &then = actions[at + period.actions];
    return now.kind == then.kind && now.stage == then.stage;
  };
  size_t end = begin;
  while (begin > 0 && repeats(begin - 1)) --begin;
  while (end + period.actions < actions.size() && repeats(end)) ++end;
  const int periods = static_cast<int>((end - begin) / period.actions) + 1;
  const int dropped =
      std::min(periods - kLeastPeriods, (count - micro_batches) / period.micro_batches);
  if (dropped <= 0) return actions;
  actions.erase(actions.begin() + begin, actions.begin() + begin + dropped * period.actions);
  return Numbered(std::move(actions));
}

}  // namespace meshplan

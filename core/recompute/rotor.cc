#include "core/recompute/rotor.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <tuple>
#include <utility>

namespace meshplan {
namespace {

using enum Operation::Kind;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kMaxEntries = 80'000'000, kMaxSlots = 1 << 18;

int64_t CommonDivisor(const Chain& chain) {
  int64_t divisor = 0;
  for (const auto* sizes : {&chain.x, &chain.xbar, &chain.ftmp, &chain.btmp, &chain.gradient}) {
    for (int64_t size : *sizes) divisor = std::gcd(divisor, size);
  }
  return std::max<int64_t>(divisor, 1);
}

}  // namespace

Rotor::Rotor(Chain chain, int64_t max_budget, std::optional<int64_t> slots)
    : chain_(std::move(chain)), extremes_(SubproblemIndex(0, chain_.length() + 1)) {
  const int n = chain_.length();
  for (int t = 0; t <= n; ++t) {
    for (int s = t; s >= 0; --s) extremes_[SubproblemIndex(s, t)] = FindExtremes(s, t);
  }
  if (max_budget < min_budget()) return;
  const int64_t memory = std::min(max_budget - chain_.x[0], Of(0, n).enough);
  const int64_t limit =
      slots.value_or(std::min<int64_t>(kMaxEntries / extremes_.size(), kMaxSlots));
  unit_ = CommonDivisor(chain_);
  if (memory / unit_ > limit) unit_ = (memory + limit - 1) / limit;
  slots_ = memory / unit_;
  table_.emplace(chain_.Discretized(unit_), slots_);
}

std::optional<Sequence> Rotor::Fastest(int64_t budget) const {
  if (budget < min_budget()) return std::nullopt;
  return Solve(0, chain_.length(), budget - chain_.x[0]);
}

template <typename Visit>
void Rotor::ForEachMove(int s, int t, Visit visit) const {
  const Way keep{KeepNeed(chain_, s, t)};
  if (s == t) return visit({0, keep, {}});
  visit({0, keep, {{s + 1, t, chain_.xbar[s + 1]}}});
  Way sweep;
  for (int k = s + 1; k <= t; ++k) {
    sweep.memory = std::max(sweep.memory, chain_.GradientAfter(t) + SweepNeed(chain_, s, k - 1));
    sweep.time += chain_.ftime[k - 1];
    visit({k, sweep, {{k, t, chain_.x[k]}, {s, k - 1, 0}}});
  }
}

Rotor::Extremes Rotor::FindExtremes(int s, int t) const {
  const int64_t rest = s < t ? chain_.xbar[s + 1] + Of(s + 1, t).enough : 0;
  Extremes found{{std::numeric_limits<int64_t>::max()}, std::max(KeepNeed(chain_, s, t), rest)};
  ForEachMove(s, t, [&](const Move& move) {
    Way way = move.own;
    for (const Part& part : move.parts) {
      const Way& least = Of(part.s, part.t).least;
      way = {std::max(way.memory, part.taken + least.memory), way.time + least.time};
    }
    if (std::tie(way.memory, way.time) < std::tie(found.least.memory, found.least.time)) {
      found.least = way;
    }
  });
  return found;
}

// The recomputation of a sequence that is known to fit, or infinity if none does.
double Rotor::Estimate(int s, int t, int64_t memory) const {
  const auto& [least, enough] = Of(s, t);
  if (memory < least.memory) return kInfinity;
  if (memory >= enough) return 0;
  return std::min(least.time,
                  table_ ? table_->At(s, t, std::min(memory / unit_, slots_)) : kInfinity);
}

Sequence Rotor::Solve(int s, int t, int64_t memory) const {
  if (s == chain_.length()) return {{Operation{kLoss}}};
  double best = kInfinity;
  int checkpoint = 0;
  ForEachMove(s, t, [&](const Move& move) {
    if (move.own.memory > memory) return;
    double time = move.own.time;
    for (const Part& part : move.parts) time += Estimate(part.s, part.t, memory - part.taken);
    if (time < best) std::tie(best, checkpoint) = std::pair(time, move.checkpoint);
  });

  Sequence sequence;
  const auto add = [&](auto item) { sequence.items.emplace_back(std::move(item)); };
  if (checkpoint == 0) {
    add(Operation{kForwardEnable, s});
    if (s < t) add(Solve(s + 1, t, memory - chain_.xbar[s + 1]));
    add(Operation{kBackward, s});
    return sequence;
  }
  for (int j = s; j < checkpoint; ++j) {
    add(Operation{j == s ? kForwardCheckpoint : kForwardNoGrad, j});
  }
  add(Solve(checkpoint, t, memory - chain_.x[checkpoint]));
  add(Solve(s, checkpoint - 1, memory));
  return sequence;
}

}  // namespace meshplan

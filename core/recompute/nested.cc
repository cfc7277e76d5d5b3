#include "core/recompute/nested.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/base/tuning.h"
#include "core/recompute/moves.h"
#include "core/recompute/simulate.h"

namespace meshplan {
namespace {

// For each step and for the end, the number of costly steps before it.
std::vector<int> CostlyCounts(const Tape& tape) {
  std::vector<int> counts = {0};
  for (const Tape::Step& step : tape.steps) counts.push_back(counts.back() + step.is_costly);
  return counts;
}

// A long buffer counts as live from its step on, until backward is there again.
Tape WithoutLongBuffers(Tape tape) {
  const std::vector<int> counts = CostlyCounts(tape);
  for (Tape::Buffer& buffer : tape.buffers) {
    const int span = counts[buffer.last] - counts[buffer.first + 1];
    if (span <= std::max(kTuning.max_short_span, counts.back() / 4)) continue;
    for (int step = buffer.first; step < tape.size(); ++step) {
      Tape::Step& facts = tape.steps[step];
      if (step > buffer.first) facts.forward_bytes += buffer.bytes;
      facts.arrival_bytes += buffer.bytes;
      facts.backward_bytes += buffer.bytes;
    }
    buffer.bytes = 0;
  }
  return tape;
}

// The cheapest cut in each of equal runs of costly steps.
std::vector<int> StageCuts(const Tape& tape, const std::vector<std::vector<int>>& crossings) {
  const std::vector<int> counts = CostlyCounts(tape);
  const int run = counts.back() / kTuning.max_rotor_stages + 1;
  const auto cost = [&](int step) {
    return std::pair(tape.Bytes(crossings[step]), *tape.steps[step].cut_seconds);
  };
  std::vector<int> cuts = {0};
  for (int step = 1; step < tape.size(); ++step) {
    if (!tape.steps[step].cut_seconds) continue;
    if (counts[step] / run > counts[cuts.back()] / run) {
      cuts.push_back(step);
    } else if (cuts.back() > 0 && cost(step) < cost(cuts.back())) {
      cuts.back() = step;
    }
  }
  cuts.push_back(tape.size());
  return cuts;
}

int Depth(const std::vector<Region>& regions) {
  std::vector<int> open;
  size_t depth = 0;
  for (const Region& region : regions) {
    while (!open.empty() && open.back() <= region.begin) open.pop_back();
    open.push_back(region.end);
    depth = std::max(depth, open.size());
  }
  return static_cast<int>(depth);
}

}  // namespace

NestedSearch::NestedSearch(const Tape& tape) : tape_(WithoutLongBuffers(tape)) {
  const auto is_pinned = [](const Tape::Step& step) {
    return step.recompute.has_value() || step.offload.value_or(false);
  };
  if (std::ranges::none_of(tape.steps, is_pinned)) MakeChain();
}

void NestedSearch::MakeChain() {
  const std::vector<std::vector<int>> crossings = tape_.Crossings();
  cuts_ = StageCuts(tape_, crossings);
  base_bytes_ = std::numeric_limits<int64_t>::max();
  for (const Tape::Step& step : tape_.steps) {
    if (step.saves_any) base_bytes_ = std::min(base_bytes_, step.arrival_bytes);
  }

  chain_ = {.x = {0}, .xbar = {0}, .gradient = {0}};
  for (size_t stage = 0; stage + 1 < cuts_.size(); ++stage) {
    const int begin = cuts_[stage], end = cuts_[stage + 1];
    const Move move = PlainMove(tape_, begin, end);
    int64_t kept = 0, scratch = 0;
    for (int index = tape_.FirstBufferFrom(begin); index < tape_.FirstBufferFrom(end); ++index) {
      const Tape::Buffer& buffer = tape_.buffers[index];
      if (buffer.first_saver < end || buffer.last >= end) kept += buffer.bytes;
    }
    double seconds = 0;
    for (int step = begin; step < end; ++step) {
      const Tape::Step& facts = tape_.steps[step];
      seconds += facts.seconds + facts.gather_seconds;
      scratch = std::max(scratch, facts.own_bytes + facts.gather_bytes);
    }
    const int64_t gradient = std::max<int64_t>(tape_.steps[end - 1].arrival_bytes - base_bytes_, 0);
    chain_.ftime.push_back(seconds + tape_.steps[begin].cut_seconds.value_or(0));
    chain_.x.push_back(tape_.Bytes(crossings[end]));
    chain_.xbar.push_back(kept);
    chain_.gradient.push_back(gradient);
    chain_.ftmp.push_back(scratch);
    chain_.btmp.push_back(
        std::max<int64_t>(move.backward_bytes - base_bytes_ - gradient - kept, 0));
  }
  chain_.btmp.push_back(0);
  chain_.btime.resize(chain_.x.size());  // No choice changes it.
}

std::optional<Recomputation> NestedSearch::Solve(const Rotor& rotor, int64_t chain_budget) const {
  const std::optional<Sequence> sequence = rotor.Fastest(chain_budget);
  if (!sequence) return std::nullopt;
  const auto [seconds, peak] = Simulate(chain_, *sequence).value();
  const double once = SequenceOf({}, chain_.length()).Cost(&chain_);
  Recomputation found{{RegionsOf(*sequence)}, seconds - once, base_bytes_ + peak};
  if (found.seconds > kTuning.max_recomputed_passes * once ||
      Depth(found.checkpoints.regions) > kTuning.max_region_depth) {
    return std::nullopt;
  }
  for (Region& region : found.checkpoints.regions) {
    region = {cuts_[region.begin], cuts_[region.end]};
  }
  return found;
}

std::optional<Recomputation> NestedSearch::Fastest(int64_t budget) {
  if (cuts_.empty()) return std::nullopt;
  return Solve(Rotor(chain_, budget - base_bytes_, kTuning.rotor_slots), budget - base_bytes_);
}

std::optional<Recomputation> NestedSearch::FindSmallest() {
  if (cuts_.empty()) return std::nullopt;
  int64_t too_small = Rotor(chain_, 0).min_budget() - 1;
  // Some more checkpoints than the fewest are enough to bring the passes down.
  int64_t fits = too_small + 1 + 8 * std::ranges::max(chain_.x);
  const Rotor rotor(chain_, fits, kTuning.rotor_slots);
  std::optional<Recomputation> best = Solve(rotor, fits);
  while (best && fits - too_small > 1 + fits / kTuning.rotor_slots) {
    const int64_t middle = too_small + (fits - too_small) / 2;
    std::optional<Recomputation> found = Solve(rotor, middle);
    (found ? fits : too_small) = middle;
    if (found) best = std::move(found);
  }
  return best;
}

}  // namespace meshplan

#include "core/recompute/flat.h"

#include <algorithm>
#include <random>
#include <set>
#include <vector>

#include "gtest/gtest.h"

namespace meshplan {
namespace {

// Step i makes buffer i from the one before, and now and then from an earlier one too. It saves
// what it reads, what it makes, or nothing.
Tape RandomTape(int seed, int length) {
  std::mt19937 random(seed);
  Tape tape;
  for (int i = 0; i < length; ++i) {
    tape.buffers.push_back({1 + static_cast<int64_t>(random() % 9), i, i});
    Tape::Step step{.reads = {i}, .seconds = 1.0 + random() % 9, .segment = i, .cut_seconds = 0};
    if (i > 0) step.reads.push_back(i - 1);
    if (i > 1 && random() % 3 == 0) step.reads.push_back(random() % (i - 1));
    const int kind = random() % 4;
    if (kind == 1) step.saves = {i};
    if (kind > 1) step.saves.assign(step.reads.begin() + 1, step.reads.end());
    step.saves_any = !step.saves.empty();
    step.saving_seconds = kind == 1 ? step.seconds : 0;
    step.is_costly = true;
    step.forward_bytes = step.own_bytes = tape.buffers[i].bytes;
    step.arrival_bytes = random() % 5;
    step.backward_bytes = step.arrival_bytes + random() % 9;
    for (int index : step.reads) tape.buffers[index].last = i;
    for (int index : step.saves) {
      tape.buffers[index].first_saver = std::min(tape.buffers[index].first_saver, i);
    }
    tape.steps.push_back(step);
  }
  return tape;
}

// Tries every way to the end, with the whole set of held buffers in place of a summary of it.
void Enumerate(const Tape& tape, int cut, const std::set<int>& held, const Recomputation& so_far,
               std::vector<Recomputation>& all) {
  if (cut == tape.size()) return all.push_back(so_far);
  const auto bytes = [&](std::set<int> buffers, const std::vector<int>& more) {
    for (int index : more) {
      if (index < cut) buffers.insert(index);
    }
    return tape.Bytes(std::vector(buffers.begin(), buffers.end()));
  };
  std::vector<Move> moves = {PlainMove(tape, cut, cut + 1)};
  for (int end = cut + 1; end <= tape.size(); ++end) {
    for (const Move& move : RecomputingMoves(tape, cut, end)) moves.push_back(move);
  }
  for (const Move& move : moves) {
    std::set<int> next = held;
    next.insert(move.holds.begin(), move.holds.end());
    const int64_t peak =
        std::max({so_far.peak_bytes, bytes(held, tape.Crossings()[cut]) + move.forward_bytes,
                  bytes(held, move.holds) + move.backward_bytes});
    Enumerate(tape, move.region.end, next, {{}, so_far.seconds + move.seconds, peak}, all);
  }
}

TEST(FlatSearch, EqualsBruteForceOnTapesWithSkips) {
  for (int seed = 0; seed < 60; ++seed) {
    const Tape tape = RandomTape(seed, 7);
    std::vector<Recomputation> all;
    Enumerate(tape, 0, {}, {}, all);
    std::ranges::sort(all, {}, &Recomputation::seconds);
    const int64_t least = std::ranges::min(all, {}, &Recomputation::peak_bytes).peak_bytes;
    FlatSearch search(tape);
    EXPECT_EQ(search.Smallest()->peak_bytes, least);
    EXPECT_FALSE(search.Fastest(least - 1));
    for (int64_t budget = least; budget <= all.front().peak_bytes; ++budget) {
      const auto best = std::ranges::find_if(all, [&](auto& r) { return r.peak_bytes <= budget; });
      EXPECT_EQ(search.Fastest(budget)->seconds, best->seconds) << seed << " in " << budget;
    }
  }
}

TEST(FlatSearch, OffloadsWithinTheHostsMemory) {
  Tape tape = RandomTape(1, 40);
  const int64_t without = FlatSearch(tape).Smallest()->peak_bytes;
  tape.host_bytes = 20;
  const int64_t some = FlatSearch(tape).Smallest()->peak_bytes;
  tape.host_bytes = 1000;
  EXPECT_LT(some, without);
  EXPECT_GE(some, without - 20);
  EXPECT_LT(FlatSearch(tape).Smallest()->peak_bytes, some);
}

}  // namespace
}  // namespace meshplan

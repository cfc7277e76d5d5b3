#include "core/recompute/moves.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <ranges>
#include <utility>

namespace meshplan {
namespace {

using Step = Tape::Step;

// Live bytes at each of a run of steps.
class LiveBytes {
 public:
  LiveBytes(int begin, int end) : begin_(begin), changes_(end - begin + 1) {}

  // From `from` to `to`, both included, as far as these are in the run.
  void Add(int from, int to, int64_t bytes) {
    to = std::min<int>(to, begin_ + changes_.size() - 2);
    if (from > to) return;
    changes_[from - begin_] += bytes;
    changes_[to + 1 - begin_] -= bytes;
  }

  // With `more(step)` bytes at each step.
  template <typename More>
  int64_t Peak(More more) const {
    int64_t live = 0, peak = 0;
    for (int i = 0; i + 1 < changes_.size(); ++i) {
      live += changes_[i];
      peak = std::max(peak, live + more(begin_ + i));
    }
    return peak;
  }

 private:
  int begin_;
  std::vector<int64_t> changes_;
};

// The buffers from before `begin` that a field of these steps lists, in order.
std::vector<int> Earlier(const Tape& tape, int begin, int end, std::vector<int> Step::* field) {
  std::vector<int> found;
  for (int step = begin; step < end; ++step) {
    std::ranges::copy_if(tape.steps[step].*field, std::back_inserter(found),
                         [&](int buffer) { return tape.buffers[buffer].first < begin; });
  }
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
  return found;
}

auto Made(const Tape& tape, int begin, int end) {
  return std::views::iota(tape.FirstBufferFrom(begin), tape.FirstBufferFrom(end));
}

// A region, to which kept steps are added one by one.
class Rerun {
 public:
  // `last` is the last step that saves anything.
  Rerun(const Tape& tape, int begin, int end, int last)
      : tape_(tape),
        last_(last),
        move_{.region = {begin, end}, .holds = Earlier(tape, begin, end, &Step::reads)},
        forward_(begin, end),
        again_(begin, last + 1),
        backward_(begin, end) {
    for (int step = begin; step <= last; ++step) {
      const Step& facts = tape.steps[step];
      move_.seconds += step < last ? facts.seconds : facts.saving_seconds;
      if (IsForeign(step)) move_.seconds += facts.gather_seconds;
    }
    for (int index : Made(tape, begin, end)) {
      const Tape::Buffer& buffer = tape.buffers[index];
      forward_.Add(buffer.first + 1, buffer.last, buffer.bytes);
      again_.Add(buffer.first + 1, buffer.first_saver < end ? last : buffer.last, buffer.bytes);
      backward_.Add(buffer.first_saver, last, buffer.bytes);
    }
  }

  bool CanKeep(int step) const {
    return !tape_.steps[step].results.empty() && (step < last_ || tape_.steps[step].saves_late);
  }

  void Keep(int step) {
    move_.keep.push_back(step);
    move_.seconds -= tape_.steps[step].costly_seconds;
    for (int index : tape_.steps[step].results) {
      const Tape::Buffer& buffer = tape_.buffers[index];
      move_.holds.push_back(index);
      forward_.Add(buffer.last + 1, Tape::kNever, buffer.bytes);
      again_.Add(move_.region.begin, step - 1, buffer.bytes);
      backward_.Add(last_ + 1, Tape::kNever, buffer.bytes);
    }
  }

  Move ToMove() const {
    const std::vector<Step>& steps = tape_.steps;
    const auto in_rerun = [&](int step) {
      const bool stops_first = step == last_ && steps[step].saving_seconds == 0;
      return steps[last_].arrival_bytes + (stops_first ? 0 : steps[step].own_bytes) +
             (IsForeign(step) ? steps[step].gather_bytes : 0);
    };
    Move move = move_;
    std::ranges::sort(move.holds);
    move.forward_bytes = forward_.Peak([&](int step) { return steps[step].forward_bytes; });
    move.backward_bytes = std::max(again_.Peak(in_rerun),
                                   backward_.Peak([&](int i) { return steps[i].backward_bytes; }));
    return move;
  }

 private:
  bool IsForeign(int step) const { return tape_.steps[step].segment != tape_.steps[last_].segment; }

  const Tape& tape_;
  int last_;
  Move move_;
  LiveBytes forward_, again_, backward_;
};

}  // namespace

Move PlainMove(const Tape& tape, int begin, int end) {
  Move move{.region = {begin, end, /*recompute=*/false},
            .holds = Earlier(tape, begin, end, &Step::saves)};
  LiveBytes forward(begin, end), backward(begin, end);
  for (int index : Made(tape, begin, end)) {
    const Tape::Buffer& buffer = tape.buffers[index];
    const bool is_saved = buffer.first_saver < end;
    if (is_saved) move.holds.push_back(index);
    forward.Add(buffer.first + 1, is_saved ? end : buffer.last, buffer.bytes);
    backward.Add(buffer.first_saver, end, buffer.bytes);
  }
  move.forward_bytes = forward.Peak([&](int step) { return tape.steps[step].forward_bytes; });
  move.backward_bytes = backward.Peak([&](int step) { return tape.steps[step].backward_bytes; });
  return move;
}

std::vector<Move> RecomputingMoves(const Tape& tape, int begin, int end) {
  int last = end - 1;
  while (last >= begin && !tape.steps[last].saves_any) --last;
  const bool is_pinned = tape.steps[begin].recompute.has_value();
  if (last < begin)
    return is_pinned ? std::vector{PlainMove(tape, begin, end)} : std::vector<Move>();

  Rerun rerun(tape, begin, end, last);
  std::vector<int> keepable;
  for (int step = begin; step <= last; ++step) {
    if (rerun.CanKeep(step) && (!is_pinned || tape.steps[step].is_kept)) keepable.push_back(step);
  }
  std::ranges::stable_sort(keepable, std::greater(), [&](int step) {
    return tape.steps[step].costly_seconds / (tape.Bytes(tape.steps[step].results) + 1);
  });
  std::vector<Move> moves;
  for (int step : keepable) {
    if (!is_pinned) moves.push_back(rerun.ToMove());
    rerun.Keep(step);
  }
  moves.push_back(rerun.ToMove());
  return moves;
}

Move Offloaded(const Tape& tape, Move move) {
  move.region.offload = true;
  move.host_bytes = 0;
  for (int buffer : move.holds) move.host_bytes += PinnedBytes(tape.buffers[buffer].bytes);
  move.seconds +=
      tape.offload_seconds * move.holds.size() + tape.seconds_per_byte * tape.Bytes(move.holds);
  for (int index : std::exchange(move.holds, {})) {  // Earlier buffers come back as copies.
    const Tape::Buffer& buffer = tape.buffers[index];
    if (buffer.first < move.region.begin) move.backward_bytes += buffer.bytes;
  }
  return move;
}

}  // namespace meshplan

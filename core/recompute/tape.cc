#include "core/recompute/tape.h"

#include <algorithm>

namespace meshplan {

int64_t Tape::Bytes(absl::Span<const int> some) const {
  int64_t bytes = 0;
  for (int buffer : some) bytes += buffers[buffer].bytes;
  return bytes;
}

double Tape::ForwardSeconds() const {
  double seconds = 0;
  for (const Step& step : steps) seconds += step.seconds;
  return seconds;
}

Tape Tape::CountingFlop() const {
  constexpr double kSecondsPerFlop = 1e-6;
  Tape tape = *this;
  for (Step& step : tape.steps) {
    const double more = step.flop * kSecondsPerFlop - step.costly_seconds;
    step.seconds += more;
    step.costly_seconds += more;
    if (step.saves_late) step.saving_seconds += more;
  }
  return tape;
}

int Tape::FirstBufferFrom(int step) const {
  return static_cast<int>(std::ranges::lower_bound(buffers, step, {}, &Buffer::first) -
                          buffers.begin());
}

std::vector<std::vector<int>> Tape::Crossings() const {
  std::vector<std::vector<int>> crossings(size() + 1);
  for (int index = 0; index < buffers.size(); ++index) {
    const Buffer& buffer = buffers[index];
    for (int step = buffer.first + 1; step <= buffer.last; ++step) crossings[step].push_back(index);
  }
  return crossings;
}

}  // namespace meshplan

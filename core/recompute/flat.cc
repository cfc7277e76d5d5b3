#include "core/recompute/flat.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <map>
#include <tuple>
#include <utility>

#include "core/base/tuning.h"

namespace meshplan {
namespace {

// Between two costly steps a region may end first, last, and where the least crosses. A long tape
// has enough choices with only that one, or with the borders of its segments.
std::vector<int> Cuts(const Tape& tape, const std::vector<std::vector<int>>& crossings) {
  std::vector<int> all = {0, tape.size()}, cheap = all, borders = all, gap;
  const auto close_gap = [&] {
    if (gap.empty()) return;
    cheap.push_back(std::ranges::min(gap, {}, [&](int step) {
      return std::pair(tape.Bytes(crossings[step]), *tape.steps[step].cut_seconds);
    }));
    all.insert(all.end(), {gap.front(), cheap.back(), gap.back()});
    gap.clear();
  };
  for (int step = 1; step < tape.size(); ++step) {
    const Tape::Step &before = tape.steps[step - 1], &here = tape.steps[step];
    if (before.is_costly) close_gap();
    if (before.segment != here.segment) {
      for (std::vector<int>* cuts : {&all, &cheap, &borders}) cuts->push_back(step);
    }
    if (here.cut_seconds && !here.recompute) gap.push_back(step);
  }
  close_gap();
  for (std::vector<int>* cuts : {&all, &cheap, &borders}) {
    std::ranges::sort(*cuts);
    cuts->erase(std::ranges::unique(*cuts).begin(), cuts->end());
  }
  if (all.size() <= kTuning.max_cuts) return all;
  const bool has_long_segments = tape.size() > 100 * borders.size();
  return cheap.size() <= kTuning.max_cuts || has_long_segments ? cheap : borders;
}

// A way to reach a cut.
struct Label {
  double cost = std::numeric_limits<double>::infinity();
  int64_t held = 0, host = 0, peak = 0;
  int previous = -1;  // An index into the labels that were extended.
  const Move* move = nullptr;

  bool exists() const { return cost < std::numeric_limits<double>::infinity(); }
};

// The labels of one cut and one set of held buffers: the cheapest of those that hold about the
// same, and the one that holds the least.
class Front {
 public:
  Front(size_t buckets, int64_t most) : buckets_(buckets + 1), scale_(buckets / (most + 1.0)) {}

  void Add(const Label& label) {
    Label& rival = buckets_[std::min<size_t>(label.held * scale_, buckets_.size() - 1)];
    if (std::tie(label.cost, label.held) < std::tie(rival.cost, rival.held)) rival = label;
    if (!least_.exists() || std::tie(label.held, label.cost) < std::tie(least_.held, least_.cost)) {
      least_ = label;
    }
  }

  // Ever larger and cheaper.
  std::vector<Label> Undominated() const {
    std::vector<Label> labels = {least_};
    for (const Label& label : buckets_) {
      if (label.cost < labels.back().cost) labels.push_back(label);
    }
    return labels;
  }

 private:
  std::vector<Label> buckets_;
  double scale_;
  Label least_;
};

using Buffers = std::vector<int>;
using Labels = std::pair<Buffers, std::vector<Label>>;

// Where many buffers cross, their subsets are too many. Those with the extreme labels stay.
std::vector<Labels> Promising(const std::map<Buffers, Front>& fronts) {
  std::vector<Labels> lists;
  lists.reserve(fronts.size());
  for (const auto& [held, front] : fronts) lists.emplace_back(held, front.Undominated());
  if (lists.size() <= kTuning.max_fronts) return lists;
  std::ranges::stable_sort(lists, {}, [](const Labels& each) { return each.second.front().held; });
  std::ranges::stable_sort(lists.begin() + kTuning.max_fronts / 2, lists.end(), {},
                           [](const Labels& each) { return each.second.back().cost; });
  lists.resize(kTuning.max_fronts);
  return lists;
}

int64_t BytesOutside(const Tape& tape, const Buffers& buffers, const Buffers& held,
                     int before = Tape::kNever) {
  int64_t bytes = 0;
  for (int index : buffers) {
    const Tape::Buffer& buffer = tape.buffers[index];
    if (buffer.first < before && !std::ranges::binary_search(held, index)) bytes += buffer.bytes;
  }
  return bytes;
}

Recomputation Traced(const std::vector<Label>& extended, Label label) {
  Recomputation found{.peak_bytes = label.peak};
  auto& [regions, keep] = found.checkpoints;
  for (; label.move != nullptr; label = extended[label.previous]) {
    const Move& move = *label.move;
    found.seconds += move.seconds;
    if (move.region.recompute || move.region.offload) regions.push_back(move.region);
    keep.insert(keep.end(), move.keep.begin(), move.keep.end());
  }
  std::ranges::reverse(regions);
  std::ranges::sort(keep);
  return found;
}

}  // namespace

FlatSearch::FlatSearch(const Tape& tape) : tape_(tape), moves_(tape.size()) {
  const std::vector<int> cuts = Cuts(tape, crossings_);
  for (size_t from = 0; from + 1 < cuts.size(); ++from) AddMoves(cuts, from);
}

void FlatSearch::AddMoves(const std::vector<int>& cuts, size_t from) {
  const int begin = cuts[from];
  const Tape::Step& first = tape_.steps[begin];
  int costly = 0;
  for (size_t to = from + 1; to < cuts.size(); ++to) {
    const int start = cuts[to - 1], end = cuts[to];
    const bool is_next = to == from + 1;
    for (int step = start; step < end; ++step) costly += tape_.steps[step].is_costly;
    const Tape::Step& last = tape_.steps[start];
    if (!is_next && (costly > kTuning.max_costly_steps || first.recompute || last.recompute ||
                     first.offload != last.offload)) {
      break;
    }

    std::vector<Move> moves;
    if (!first.recompute.value_or(false)) moves.push_back(PlainMove(tape_, begin, end));
    if (first.recompute.value_or(true)) {
      std::ranges::move(RecomputingMoves(tape_, begin, end), std::back_inserter(moves));
    }
    const double cut_seconds =
        first.cut_seconds.value_or(0) + (end < tape_.size() ? *tape_.steps[end].cut_seconds : 0);
    for (Move& move : moves) {
      if (first.offload.value_or(tape_.host_bytes > 0)) {
        moves_[begin].push_back(Offloaded(tape_, move));
        moves_[begin].back().seconds += cut_seconds;
      }
      if (first.offload.value_or(false) || !(move.region.recompute || is_next)) continue;
      if (move.region.recompute) move.seconds += cut_seconds;
      moves_[begin].push_back(std::move(move));
    }
  }
  move_count_ += moves_[begin].size();
}

std::optional<Recomputation> FlatSearch::Fastest(int64_t budget) {
  return Search(
      Goal::kTime, budget,
      std::clamp(kTuning.max_extensions / move_count_, kTuning.min_buckets, kTuning.max_buckets));
}

// Buckets tell times apart. The way that holds the least is kept with any number of them.
std::optional<Recomputation> FlatSearch::FindSmallest() {
  std::optional<Recomputation> smallest =
      Search(Goal::kPeak, std::numeric_limits<int64_t>::max(), kTuning.min_buckets);
  if (!smallest) return smallest;
  return Search(Goal::kTime, smallest->peak_bytes, kTuning.min_buckets).value_or(*smallest);
}

std::optional<Recomputation> FlatSearch::Search(Goal goal, int64_t budget, size_t buckets) const {
  int64_t saved = 0, least_other = budget;
  for (const Tape::Buffer& buffer : tape_.buffers) {
    if (buffer.first_saver != Tape::kNever) saved += buffer.bytes;
  }
  for (const Tape::Step& step : tape_.steps) {
    if (step.saves_any) least_other = std::min(least_other, step.backward_bytes);
  }
  const int64_t most = std::min(saved, budget - least_other);

  // By cut, and by those of its crossing buffers that are held.
  std::vector<std::map<Buffers, Front>> fronts(tape_.size() + 1);
  fronts[0].try_emplace({}, buckets, most).first->second.Add({.cost = 0});
  std::vector<Label> extended;
  for (int cut = 0; cut < tape_.size(); ++cut) {
    for (const auto& [held, labels] : Promising(std::exchange(fronts[cut], {}))) {
      const auto offset = static_cast<int>(extended.size());
      extended.insert(extended.end(), labels.begin(), labels.end());
      const int64_t passing = BytesOutside(tape_, crossings_[cut], held);
      for (const Move& move : moves_[cut]) {
        const int64_t need =
            std::max(passing + move.forward_bytes,
                     BytesOutside(tape_, move.holds, held, cut) + move.backward_bytes);
        if (labels.front().held + need > budget) continue;
        const int64_t added = BytesOutside(tape_, move.holds, held);
        Buffers next;
        std::ranges::set_union(held, move.holds, std::back_inserter(next));
        std::erase_if(next, [&](int index) { return tape_.buffers[index].last < move.region.end; });
        Front* front = nullptr;
        for (int i = 0; i < labels.size() && labels[i].held + need <= budget; ++i) {
          const Label& label = labels[i];
          if (label.host + move.host_bytes > tape_.host_bytes) continue;
          if (front == nullptr) {
            front = &fronts[move.region.end].try_emplace(next, buckets, most).first->second;
          }
          const int64_t peak = std::max(label.peak, label.held + need);
          front->Add({goal == Goal::kTime ? label.cost + move.seconds : peak, label.held + added,
                      label.host + move.host_bytes, peak, offset + i, &move});
        }
      }
    }
  }
  if (fronts.back().empty()) return std::nullopt;
  return Traced(extended, fronts.back().begin()->second.Undominated().back());
}

}  // namespace meshplan

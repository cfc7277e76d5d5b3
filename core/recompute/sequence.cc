#include "core/recompute/sequence.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <numeric>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace meshplan {
namespace {

using enum Operation::Kind;

// Forward and backward of the stages from `begin` to before `end`. `regions` has those inside.
Sequence Process(absl::Span<const Region> regions, int begin, int end, bool has_loss) {
  Sequence sequence, backward;
  for (int stage = begin; stage < end;) {
    while (!regions.empty() && (regions.front().begin < stage || !regions.front().recompute)) {
      regions.remove_prefix(1);
    }
    if (regions.empty() || regions.front().begin > stage) {
      sequence.items.emplace_back(Operation{kForwardEnable, stage});
      backward.items.emplace_back(Operation{kBackward, stage++});
      continue;
    }
    const int last = regions.front().end - 1;
    sequence.items.emplace_back(Operation{kForwardCheckpoint, stage});
    if (last > stage) {
      sequence.items.emplace_back(
          Operation{last > stage + 1 ? kForward : kForwardNoGrad, stage + 1, last});
    }
    backward.items.emplace_back(Process(regions.subspan(1), stage, last + 1, false));
    stage = last + 1;
  }
  if (has_loss) sequence.items.emplace_back(Operation{kLoss});
  std::move(backward.items.rbegin(), backward.items.rend(), std::back_inserter(sequence.items));
  return sequence;
}

}  // namespace

double Operation::Cost(const Chain* chain) const {
  if (kind == kBackward) return chain != nullptr ? chain->btime[stage] : 1;
  if (kind >= kLoss) return 0;
  if (chain == nullptr) return last - stage + 1;
  return std::accumulate(chain->ftime.begin() + stage, chain->ftime.begin() + last + 1, 0.0);
}

std::string Operation::ToString() const {
  constexpr std::array<std::string_view, 9> kNames = {"F", "Fe", "Fn", "CF", "L",
                                                      "B", "WM", "RM", "DM"};
  if (kind == kLoss) return "L";
  return absl::StrCat(kNames[kind], "_", stage, last > stage ? absl::StrCat("->", last) : "");
}

std::vector<Operation> Sequence::Flattened() const {
  std::vector<Operation> operations;
  for (const auto& item : items) {
    if (const auto* nested = std::get_if<Sequence>(&item)) {
      std::ranges::copy(nested->Flattened(), std::back_inserter(operations));
    } else {
      operations.push_back(std::get<Operation>(item));
    }
  }
  return operations;
}

Sequence Sequence::Shifted(int offset) const {
  Sequence shifted;
  for (const auto& item : items) {
    if (const auto* each = std::get_if<Operation>(&item)) {
      shifted.items.emplace_back(Operation{each->kind, each->stage + offset, each->last + offset});
    } else {
      shifted.items.emplace_back(std::get<Sequence>(item).Shifted(offset));
    }
  }
  return shifted;
}

double Sequence::Cost(const Chain* chain) const {
  double cost = 0;
  for (const Operation& operation : Flattened()) cost += operation.Cost(chain);
  return cost;
}

std::string Sequence::ToString() const {
  return absl::StrJoin(Flattened(), " ", [](std::string* out, const Operation& operation) {
    out->append(operation.ToString());
  });
}

std::vector<Region> RegionsOf(const Sequence& sequence) {
  std::vector<Region> regions;
  for (const auto& [kind, stage, last] : sequence.Flattened()) {
    if (kind == kForwardCheckpoint) regions.push_back({stage, stage + 1});
    if (kind == kForwardNoGrad || kind == kForward) regions.back().end = last + 1;
  }
  std::ranges::sort(regions, {}, [](const Region& r) { return std::pair(r.begin, -r.end); });
  return regions;
}

Sequence SequenceOf(absl::Span<const Region> regions, int stages) {
  return Process(regions, 0, stages, /*has_loss=*/true);
}

}  // namespace meshplan

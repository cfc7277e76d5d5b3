#include "core/planner/standard/advice.h"

#include <algorithm>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace meshplan {
namespace {

std::vector<Advice> Changes(const StandardLayout& given, int rows) {
  std::vector<Advice> changes;
  const auto add = [&](std::string_view name, const auto& from, const auto& to) -> Advice& {
    return changes.emplace_back(absl::StrCat(name, " ", from, " -> ", to), given);
  };
  const auto& names = StandardLayout::kRecomputeNames;
  for (size_t mode = 0; mode < names.size(); ++mode) {
    const auto recompute = static_cast<StandardLayout::Recompute>(mode);
    if (recompute == given.recompute) continue;
    add("recompute", names[static_cast<int>(given.recompute)], names[mode]).layout.recompute =
        recompute;
  }
  if (given.tp > 1) {
    const bool is_on = given.sequence_parallel;
    add("sequence_parallel", is_on ? "true" : "false", is_on ? "false" : "true")
        .layout.sequence_parallel = !is_on;
  }
  for (int zero = 0; zero <= 3 && given.dp > 1; ++zero) {
    if (zero != given.zero) add("zero", given.zero, zero).layout.zero = zero;
  }
  const auto halved_and_doubled = [](int size) {
    return size % 2 == 0 ? std::vector{size / 2, size * 2} : std::vector{size * 2};
  };
  const int micro_batch = given.micro_batch > 0 ? given.micro_batch : rows;
  for (int size : halved_and_doubled(micro_batch))
    add("micro_batch", micro_batch, size).layout.micro_batch = size;
  for (int size : halved_and_doubled(given.interleave))
    add("interleave", given.interleave, size).layout.interleave = size;

  // Data parallelism takes up the devices that another kind frees, or gives what it needs.
  using Size = std::pair<std::string_view, int StandardLayout::*>;
  const Size dp = {"dp", &StandardLayout::dp}, fsdp = {"fsdp", &StandardLayout::fsdp};
  const auto& [data_name, data] = given.dp == 1 && given.fsdp > 1 ? fsdp : dp;
  for (const auto& [name, field] :
       {Size{"tp", &StandardLayout::tp}, Size{"pp", &StandardLayout::pp},
        Size{"cp", &StandardLayout::cp}, fsdp}) {
    for (int size : halved_and_doubled(given.*field)) {
      const int64_t both = int64_t{given.*data} * given.*field;
      if (field == data || both % size != 0) continue;
      Advice& advice = add(name, given.*field, size);
      advice.layout.*field = size;
      advice.layout.*data = static_cast<int>(both / size);
      if (advice.layout.pp == 1) advice.layout.interleave = 1;
      absl::StrAppend(&advice.change, ", with ", data_name, " ", advice.layout.*data);
    }
  }
  return changes;
}

}  // namespace

std::optional<Advice> Advise(const Plan& estimate, int64_t rows, StandardPlanner& standard,
                             Deadline& deadline) {
  const bool fits = estimate.peak.total() <= estimate.memory_budget;
  double to_beat = fits ? estimate.step.total() : kInfinity;
  std::optional<Advice> best;
  for (Advice& advice :
       Changes(*estimate.layout, static_cast<int>(std::min<int64_t>(rows, 1 << 30)))) {
    if (deadline.Check()) break;
    const absl::StatusOr<Candidate> changed = standard.Estimate(advice.layout);
    if (!changed.ok() || changed->peak_bytes() > estimate.memory_budget ||
        changed->seconds() > to_beat * (1 - kTuning.significant_share)) {
      continue;
    }
    to_beat = advice.step_seconds = changed->seconds();
    advice.peak_bytes = changed->peak_bytes();
    best = std::move(advice);
  }
  return best;
}

}  // namespace meshplan

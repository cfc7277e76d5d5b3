#include "server/solve/model/moments.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/time/clock.h"

namespace meshplan::strategies {
namespace {

// By moment, the most by which any assignment's usage exceeds its usage at `reference`.
std::vector<double> MostAbove(const Model& model, int reference) {
  std::vector<double> above(model.room.size() + 1), usages;
  std::vector<std::pair<int, const Load*>> events;
  for (const Model::Choice& choice : model.variables) {
    events.clear();
    usages.assign(choice.size(), 0);
    for (const Load& load : choice.loads) {
      events.emplace_back(load.span.begin, &load);
      events.emplace_back(load.span.end, &load);
      if (!load.span.Holds(reference)) continue;
      std::ranges::transform(usages, load.usages, usages.begin(), std::minus());
    }
    std::ranges::sort(events);
    double most = std::ranges::max(usages);
    above[0] += most;
    for (const auto& [moment, load] : events) {
      const double sign = moment == load->span.begin ? 1 : -1;
      for (int value = 0; value < usages.size(); ++value)
        usages[value] += sign * load->usages[value];
      const double before = std::exchange(most, std::ranges::max(usages));
      above[moment] += most - before;
    }
  }
  std::partial_sum(above.begin(), above.end(), above.begin());
  return above;
}

// Keeps the given moments, which are in order, and joins the loads that then have one span.
void KeepMoments(const std::vector<int>& kept, Model& model) {
  std::vector<int> before(model.room.size() + 1);
  for (int moment : kept) before[moment + 1] = 1;
  std::partial_sum(before.begin(), before.end(), before.begin());
  for (int i = 0; i < kept.size(); ++i) model.room[i] = model.room[kept[i]];
  model.room.resize(kept.size());

  for (Model::Choice& choice : model.variables) {
    std::vector<Load> loads = std::exchange(choice.loads, {});
    for (Load& load : loads) load.span = {before[load.span.begin], before[load.span.end]};
    std::ranges::sort(loads, {}, &Load::span);
    for (Load& load : loads) {
      if (load.span.empty()) continue;
      if (choice.loads.empty() || choice.loads.back().span != load.span) {
        choice.loads.push_back(std::move(load));
      } else {
        std::vector<double>& sum = choice.loads.back().usages;
        std::ranges::transform(sum, load.usages, sum.begin(), std::plus());
      }
    }
  }
}

}  // namespace

void DropImpliedMoments(Model& model, absl::Time deadline) {
  constexpr int kPatience = 8;        // References in a row that may fail to drop
  constexpr double kProgress = 0.01;  // this part of the moments.
  // The tightest moments imply the most. The first reference is none, at which nothing is used.
  std::vector<bool> was_reference(model.room.size());
  int reference = -1;
  for (int failures = 0; failures < kPatience && absl::Now() < deadline;) {
    const std::vector<double> above = MostAbove(model, reference);
    const double room = reference < 0 ? 0 : model.room[reference];
    std::vector<int> kept;
    for (int moment = 0; moment < model.room.size(); ++moment) {
      if (moment != reference && room + above[moment] <= model.room[moment]) continue;
      was_reference[kept.size()] = was_reference[moment] || moment == reference;
      kept.push_back(moment);
    }
    failures = kept.size() < (1 - kProgress) * model.room.size() ? 0 : failures + 1;
    KeepMoments(kept, model);

    reference = -1;
    for (int moment = 0; moment < model.room.size(); ++moment) {
      if (was_reference[moment]) continue;
      if (reference < 0 || model.room[moment] < model.room[reference]) reference = moment;
    }
    if (reference < 0) return;
  }
}

}  // namespace meshplan::strategies

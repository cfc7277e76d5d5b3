#include "core/solver/combiner.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <ranges>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "core/base/tuning.h"

namespace meshplan {
namespace {

// All that later stages need to know about the memory of the first ones: what those hold at the
// moments that are still to come, at the worst of their own moments, and at the update.
enum Gauge { kLater, kOwn, kUpdate };
using Bytes = std::array<double, 3>;

Bytes Extend(const Bytes& bytes, const Cost& cost) {
  const double later = bytes[kLater] + cost.resident + cost.kept;
  return {later, std::max(bytes[kOwn] + cost.resident + cost.gradient, later + cost.working),
          bytes[kUpdate] + cost.resident + cost.gradient + cost.update};
}

// What a stage and the `rest` after it add to each gauge of the stages before.
Bytes Prepend(const Cost& cost, const Bytes& rest) {
  return {cost.resident + cost.kept + std::max(cost.working + rest[kOwn], rest[kLater]),
          cost.resident + cost.gradient + rest[kOwn],
          cost.resident + cost.gradient + cost.update + rest[kUpdate]};
}

// Before the stage's backward, in it, after it and in the update.
bool HoldsNoMore(const Cost& a, const Cost& b) {
  const auto held = [](const Cost& cost) {
    const double before = cost.resident + cost.kept, after = cost.resident + cost.gradient;
    return std::array{before, before + cost.working, after, after + cost.update};
  };
  return std::ranges::equal(held(a), held(b), std::less_equal());
}

// The least and the most that the remaining stages can add to each gauge.
struct Remainder {
  Bytes least = {kInfinity, kInfinity, kInfinity};
  Bytes most = {};
};

// Choices for the first stages.
struct Partial {
  double seconds = 0;
  Bytes bytes = {};
  double least_peak = 0;  // Of any way to finish it.
  int output = 0;
  int previous = 0;  // An index into the partial solutions of one stage less.
  const Choice* choice = nullptr;
  double slack = 0;
};

// Drops those for which a faster one needs no more memory, and sorts the rest by output and then by
// time. It stops early beyond `width`.
std::vector<const Partial*> Undominated(std::vector<const Partial*> partials, int width) {
  std::ranges::stable_sort(partials, {}, [](const Partial* p) {
    return std::tie(p->output, p->seconds, p->least_peak);
  });
  std::vector<const Partial*> front;
  Bytes least = {};  // Of the front's with the same output.
  for (const Partial* partial : partials) {
    const auto is_within = [&](const Bytes& bytes) {
      return std::ranges::equal(bytes, partial->bytes, std::less_equal());
    };
    if (front.empty() || front.back()->output != partial->output) least.fill(kInfinity);
    bool dominated = false;
    for (const Partial* faster : std::views::reverse(front)) {
      if (dominated || faster->output != partial->output || !is_within(least)) break;
      dominated = is_within(faster->bytes);
    }
    if (dominated) continue;
    front.push_back(partial);
    std::ranges::transform(least, partial->bytes, least.begin(), std::ranges::min);
    if (front.size() > width) break;
  }
  return front;
}

// Of those whose memory is the same in whole units, the one with the least slack. The fastest would
// be the one with the most memory, and over a long chain that bias adds up.
std::vector<const Partial*> Merged(const std::vector<Partial>& partials, double unit) {
  absl::flat_hash_map<std::pair<int, std::array<int64_t, 3>>, size_t> places;
  std::vector<const Partial*> merged;
  for (const Partial& partial : partials) {
    std::array<int64_t, 3> units;
    std::ranges::transform(partial.bytes, units.begin(),
                           [&](double bytes) { return bytes / unit; });
    const auto [place, is_new] = places.try_emplace({partial.output, units}, merged.size());
    if (is_new) merged.push_back(&partial);
    if (partial.slack < merged[place->second]->slack) merged[place->second] = &partial;
  }
  return merged;
}

// Returns whether no undominated partial solution had to go. `doublings` is how often the unit
// had to grow, which changes little from one stage to the next.
bool Prune(std::vector<Partial>& partials, double budget, int width, int& doublings) {
  std::vector<const Partial*> front;
  front.reserve(partials.size());
  for (const Partial& partial : partials) front.push_back(&partial);
  front = Undominated(std::move(front), width);
  const bool exact = front.size() <= width;
  if (!exact) {
    const Partial& smallest = *std::ranges::min_element(
        partials, {}, [](const Partial& p) { return std::pair(p.least_peak, p.seconds); });
    const double range = std::max(budget - smallest.least_peak, 1.0);
    for (doublings = std::max(doublings - 1, 0);; ++doublings) {
      const double unit = std::ldexp(range / width / 4, doublings);
      front = Undominated(Merged(partials, unit), width);
      if (front.size() <= width || unit > budget) break;  // Outputs may outnumber `width`.
    }
    front.push_back(&smallest);  // It is the most likely to fit in the end.
  }
  std::vector<Partial> kept;
  kept.reserve(front.size());
  for (const Partial* partial : front) kept.push_back(*partial);
  partials = std::move(kept);
  return exact;
}

}  // namespace

Combiner::Combiner(const Problem& problem, double traffic_weight)
    : problem_(problem), traffic_weight_(traffic_weight), pools_(problem.subproblems.size()) {}

void Combiner::Add(int stage, Choice choice) {
  const auto dominates = [&](const Choice& a, const Choice& b) {
    return SecondsOf(a) <= SecondsOf(b) && HoldsNoMore(a.cost, b.cost);
  };
  auto& rivals = pools_[problem_.stages[stage]][{choice.values[kInput], choice.values[kOutput]}];
  if (std::ranges::any_of(rivals, [&](const Choice& c) { return dominates(c, choice); })) return;
  std::erase_if(rivals, [&](const Choice& c) { return dominates(choice, c); });
  rivals.push_back(std::move(choice));
}

std::vector<Choice> Combiner::ChoicesOf(int stage) const {
  std::vector<Choice> all;
  for (const auto& [ends, choices] : pools_[problem_.stages[stage]]) {
    all.insert(all.end(), choices.begin(), choices.end());
  }
  return all;
}

Solution Combiner::Cheapest(const Prices& prices) const {
  struct Way {
    double cost = 0;
    const Choice* first = nullptr;
  };
  const int stages = static_cast<int>(problem_.stages.size());
  std::vector<absl::flat_hash_map<int, Way>> to_end(stages + 1);  // By stage and input.
  to_end[stages][0] = {};
  for (int stage = stages - 1; stage >= 0; --stage) {
    const Cost weights = WeightsOf(stage, stages, traffic_weight_, prices);
    for (const auto& [ends, choices] : pools_[problem_.stages[stage]]) {
      const auto rest = to_end[stage + 1].find(ends.second);
      if (rest == to_end[stage + 1].end()) continue;
      Way& best = to_end[stage].try_emplace(ends.first, kInfinity).first->second;
      for (const Choice& choice : choices) {
        const double cost = choice.cost.Dot(weights) + rest->second.cost;
        if (cost < best.cost) best = {cost, &choice};
      }
    }
  }
  std::vector<Choice> choices;
  for (int stage = 0, input = 0; stage < stages; ++stage) {
    input = choices.emplace_back(*to_end[stage].at(input).first).values[kOutput];
  }
  return {std::move(choices), traffic_weight_};
}

Combiner::Result Combiner::Fastest(double budget, int width) const {
  return Fastest(
      budget, width, [&](int, const Choice& choice) { return SecondsOf(choice); }, kInfinity);
}

Combiner::Result Combiner::Fastest(double budget, int width, Slack slack, double most_slack) const {
  const int stages = static_cast<int>(problem_.stages.size());
  // By stage and input. An input from which the end cannot be reached is absent.
  std::vector<std::map<int, Remainder>> remainders(stages + 1);
  remainders[stages][0] = {.least = {}};
  for (int stage = stages - 1; stage >= 0; --stage) {
    for (const auto& [ends, choices] : pools_[problem_.stages[stage]]) {
      const auto rest = remainders[stage + 1].find(ends.second);
      if (rest == remainders[stage + 1].end()) continue;
      auto& [least, most] = remainders[stage][ends.first];
      for (const Choice& choice : choices) {
        std::ranges::transform(least, Prepend(choice.cost, rest->second.least), least.begin(),
                               std::ranges::min);
        std::ranges::transform(most, Prepend(choice.cost, rest->second.most), most.begin(),
                               std::ranges::max);
      }
    }
  }

  Result result;
  std::vector<std::vector<Partial>> partials(stages + 1);
  partials[0] = {Partial{}};
  std::vector<double> slacks;
  int doublings = 0;
  for (int stage = 0; stage < stages; ++stage) {
    for (const auto& [ends, choices] : pools_[problem_.stages[stage]]) {
      const auto rest = remainders[stage + 1].find(ends.second);
      if (rest == remainders[stage + 1].end()) continue;
      slacks.clear();
      for (const Choice& choice : choices) slacks.push_back(slack(stage, choice));
      for (int i = 0; i < partials[stage].size(); ++i) {
        const Partial& before = partials[stage][i];
        if (before.output != ends.first) continue;
        for (const Choice& choice : choices) {
          Partial next{before.seconds + SecondsOf(choice),
                       Extend(before.bytes, choice.cost),
                       0,
                       ends.second,
                       i,
                       &choice,
                       before.slack + slacks[&choice - choices.data()]};
          for (Gauge gauge : {kLater, kOwn, kUpdate}) {
            double& bytes = next.bytes[gauge];
            next.least_peak = std::max(next.least_peak, bytes + rest->second.least[gauge]);
            // Below this level the gauge cannot matter, so it must not keep a slower one alive.
            bytes = std::max(bytes, budget - rest->second.most[gauge] - 1);
          }
          if (next.least_peak <= budget && next.slack <= most_slack)
            partials[stage + 1].push_back(next);
        }
      }
    }
    result.exact &= Prune(partials[stage + 1], budget, width, doublings);
  }
  if (partials[stages].empty()) return result;

  std::vector<Choice> choices(stages);
  for (int stage = stages, index = 0; stage > 0; index = partials[stage--][index].previous) {
    choices[stage - 1] = *partials[stage][index].choice;
  }
  result.solution = Tidied(std::move(choices), budget);
  if (!result.exact) result.solution = Tidied(Uniform(*std::move(result.solution), budget), budget);
  return result;
}

Solution Combiner::Levelled(Solution solution) const {
  const auto others = [&](int stage, double working) {
    const Choice& own = solution.choices[stage];
    Cost limit = own.cost;
    limit.working = working;
    return pools_[problem_.stages[stage]].at({own.values[kInput], own.values[kOutput]}) |
           std::views::filter([=](const Choice& other) { return HoldsNoMore(other.cost, limit); });
  };
  const auto working = [](const Choice& choice) { return choice.cost.working; };
  const auto seconds = [&](const Choice& choice) { return SecondsOf(choice); };
  double level = 0;
  for (int stage = 0; stage < solution.choices.size(); ++stage)
    level = std::max(level,
                     std::ranges::min(others(stage, kInfinity) | std::views::transform(working)));
  for (int stage = 0; stage < solution.choices.size(); ++stage)
    solution.choices[stage] = std::ranges::min(others(stage, level), {}, seconds);
  return {std::move(solution.choices), traffic_weight_};
}

std::vector<std::vector<int>> Combiner::Swappable(const std::vector<Choice>& choices) const {
  std::map<std::tuple<int, int, int>, std::vector<int>> swappable;
  for (int stage = 0; stage < choices.size(); ++stage) {
    const Assignment& values = choices[stage].values;
    swappable[{problem_.stages[stage], values[kInput], values[kOutput]}].push_back(stage);
  }
  const auto groups = std::views::values(swappable);
  return {groups.begin(), groups.end()};
}

// Filling the last bytes of a budget takes many choices that few stages make. Each of those gives
// way to a more common one, where that fits and costs next to nothing.
std::vector<Choice> Combiner::Uniform(Solution solution, double budget) const {
  const double limit = solution.seconds * (1 + kTuning.uniformity_share);
  for (const std::vector<int>& stages : Swappable(solution.choices)) {
    std::map<std::pair<int, Assignment>, std::vector<int>> by_choice;
    for (int stage : stages)
      by_choice[{solution.choices[stage].variant, solution.choices[stage].values}].push_back(stage);
    std::vector<std::vector<int>> alike;
    std::ranges::move(std::views::values(by_choice), std::back_inserter(alike));
    std::ranges::stable_sort(alike, {}, &std::vector<int>::size);
    for (auto rare = alike.begin(); rare != alike.end(); ++rare) {
      for (auto common = alike.end(); --common != rare;) {
        const Choice& choice = solution.choices[common->front()];
        const double more = SecondsOf(choice) - SecondsOf(solution.choices[rare->front()]);
        if (solution.seconds + more * rare->size() > limit) continue;
        std::vector<Choice> choices = solution.choices;
        for (int stage : *rare) choices[stage] = choice;
        Solution other(std::move(choices), traffic_weight_);
        if (other.peak_bytes > budget) continue;
        solution = std::move(other);
        common->insert(common->end(), rare->begin(), rare->end());
        break;
      }
    }
  }
  return std::move(solution.choices);
}

// Stages that can swap their choices come out in no particular order. Those that keep the least go
// first, which reads better and seldom raises the peak.
Solution Combiner::Tidied(std::vector<Choice> choices, double budget) const {
  std::vector<Choice> sorted(choices.size());
  for (const std::vector<int>& stages : Swappable(choices)) {
    std::vector<int> order = stages;
    std::ranges::stable_sort(order, {}, [&](int stage) {
      return std::tie(choices[stage].cost.kept, choices[stage].cost.seconds);
    });
    for (int i = 0; i < stages.size(); ++i) sorted[stages[i]] = choices[order[i]];
  }
  Solution tidy(std::move(sorted), traffic_weight_);
  return tidy.peak_bytes <= budget ? tidy : Solution(std::move(choices), traffic_weight_);
}

}  // namespace meshplan

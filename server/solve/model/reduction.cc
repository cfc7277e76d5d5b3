#include "server/solve/model/reduction.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

#include "absl/time/clock.h"
#include "core/solver/primitives/peak_tree.h"
#include "server/solve/model/moments.h"

namespace meshplan::strategies {
namespace {

// One round of `Reduce`.
class Reducer {
 public:
  explicit Reducer(const Model& model) : model_(model), values_(model.size()) {
    for (Variable v = 0; v < model.size(); ++v) {
      for (int value = 0; value < model.variables[v].size(); ++value) {
        if (model.variables[v].costs[value] < kCeiling) values_[v].push_back(value);
      }
    }
  }

  bool IsSolvable() const { return std::ranges::none_of(values_, &std::vector<int>::empty); }

  // Drops values that overflow the room all by themselves.
  void DropOversized() {
    std::vector<double> excess(model_.room.size());
    std::ranges::transform(model_.room, excess.begin(), std::negate());
    const PeakTree spare(excess);
    std::vector<std::tuple<int, int, const Load*>> events;
    std::vector<double> usages;
    for (Variable v = 0; v < model_.size(); ++v) {
      events.clear();
      for (const Load& load : model_.variables[v].loads) {
        events.emplace_back(load.span.begin, 1, &load);
        events.emplace_back(load.span.end, -1, &load);
      }
      std::ranges::sort(events);
      usages.assign(model_.variables[v].size(), 0);
      double most = 0;
      for (int since = 0; const auto& [moment, sign, load] : events) {
        if (since < moment && most + spare.Peak() > 0) {
          const double peak = spare.Peak({since, moment});
          std::erase_if(values_[v], [&](int value) { return usages[value] + peak > 0; });
        }
        since = moment;
        most = 0;
        for (int value : values_[v]) {
          most = std::max(most, usages[value] += sign * load->usages[value]);
        }
      }
    }
  }

  // Drops values that cost the ceiling with every value of a neighbour, until there are none.
  void DropUnsupported() {
    std::vector<Variable> changed(model_.size());
    std::iota(changed.begin(), changed.end(), 0);
    std::vector<bool> is_listed(model_.size(), true);
    while (!changed.empty()) {
      const Variable v = changed.back();
      changed.pop_back();
      is_listed[v] = false;
      for (const Arc& arc : model_.variables[v].arcs) {
        if (!arc.matrix->has_ceiling) continue;
        const size_t dropped = std::erase_if(values_[arc.other], [&](int theirs) {
          return std::ranges::none_of(values_[v],
                                      [&](int own) { return arc.Cost(own, theirs) < kCeiling; });
        });
        if (dropped == 0 || is_listed[arc.other]) continue;
        is_listed[arc.other] = true;
        changed.push_back(arc.other);
      }
    }
  }

  void DropDominated(absl::Time deadline) {
    for (Variable v = 0; v < model_.size() && absl::Now() < deadline; ++v) {
      std::vector<int>& values = values_[v];
      for (int i = static_cast<int>(values.size()) - 1; i >= 0; --i) {
        const auto dominates = [&](int other) {
          return other != values[i] && Dominates(v, other, values[i]);
        };
        if (std::ranges::any_of(values, dominates)) values.erase(values.begin() + i);
      }
    }
  }

  // Every value must be supported.
  Substitution Merge() const {
    // A forest, in which each variable follows its parent. `leaders` finds the roots quickly.
    std::vector<std::vector<Arc>> followers(model_.size());
    std::vector<Variable> leaders(model_.size());
    std::iota(leaders.begin(), leaders.end(), 0);
    const auto root = [&](Variable v) {
      while (leaders[v] != v) v = leaders[v] = leaders[leaders[v]];
      return v;
    };
    for (Variable v = 0; v < model_.size(); ++v) {
      for (const Arc& arc : model_.variables[v].arcs) {
        if (!arc.matrix->has_ceiling || values_[arc.other].size() == 1) continue;
        if (leaders[arc.other] != arc.other || root(v) == arc.other || !Decides(v, arc)) continue;
        leaders[arc.other] = v;
        followers[v].push_back(arc);
      }
    }

    Substitution result{.sources = std::vector<Substitution::Source>(model_.size())};
    for (Variable v = 0; v < model_.size(); ++v) {
      if (leaders[v] != v) continue;
      const Variable merged = values_[v].size() > 1 ? result.variables++ : Substitution::kNone;
      result.sources[v] = {merged, values_[v]};
      for (std::vector<Variable> open = {v}; !open.empty();) {
        const Variable parent = open.back();
        open.pop_back();
        for (const Arc& arc : followers[parent]) {
          result.sources[arc.other] = result.sources[parent];
          for (int& value : result.sources[arc.other].values) {
            value = *std::ranges::find_if(
                values_[arc.other], [&](int theirs) { return arc.Cost(value, theirs) < kCeiling; });
          }
          open.push_back(arc.other);
        }
      }
    }
    return result;
  }

 private:
  // Whether `better` uses and costs no more than `worse`, whatever the neighbours choose.
  bool Dominates(Variable v, int better, int worse) const {
    const Model::Choice& choice = model_.variables[v];
    for (const Load& load : choice.loads) {
      if (load.usages[better] > load.usages[worse]) return false;
    }
    // Later links could make up for a loss, but rarely do.
    double loss = choice.costs[better] - choice.costs[worse];
    for (const Arc& arc : choice.arcs) {
      double most = -kInfinity;
      for (int theirs : values_[arc.other]) {
        const double cost = arc.Cost(worse, theirs), instead = arc.Cost(better, theirs);
        if (cost >= kCeiling) continue;
        most = std::max(most, instead - cost);
        if (instead >= kCeiling || loss + most > 0) return false;
      }
      loss += most;
    }
    return loss <= 0;
  }

  // Whether each value of `v` leaves the other variable just one.
  bool Decides(Variable v, const Arc& arc) const {
    return std::ranges::all_of(values_[v], [&](int own) {
      return std::ranges::count_if(values_[arc.other], [&](int theirs) {
               return arc.Cost(own, theirs) < kCeiling;
             }) == 1;
    });
  }

  const Model& model_;
  std::vector<std::vector<int>> values_;  // By variable, those that are left.
};

int64_t CountValues(const Model& model) {
  int64_t count = 0;
  for (const Model::Choice& choice : model.variables) count += choice.size();
  return count;
}

}  // namespace

std::optional<Reduction> Reduce(Model model, absl::Time deadline) {
  constexpr double kWorthAnotherRound = 0.98;  // Of the values are left, at most.
  Substitution whole = Substitution::Identity(model);
  for (bool is_first = true, shrinks = true;; is_first = false) {
    const bool overflows = std::ranges::any_of(model.room, [](double room) { return room < 0; });
    if (overflows || model.fixed_cost >= kCeiling) return std::nullopt;
    if (!is_first) DropImpliedMoments(model, deadline);
    if (!shrinks || absl::Now() >= deadline) return Reduction{std::move(model), std::move(whole)};

    Reducer reducer(model);
    reducer.DropOversized();
    if (!is_first) reducer.DropDominated(deadline);  // It finds little before variables merge.
    reducer.DropUnsupported();
    if (!reducer.IsSolvable()) return std::nullopt;
    const Substitution step = reducer.Merge();
    const int64_t before = CountValues(model);
    model = step.Apply(model);
    whole.Append(step);
    shrinks = is_first || CountValues(model) < kWorthAnotherRound * before;
  }
}

}  // namespace meshplan::strategies

#include "server/solve/search/candidate.h"

#include <algorithm>

namespace meshplan::strategies {

// What toggling it changes.
struct Candidate::Part {
  double Worth(const Prices& prices) const {
    double worth = 0;
    for (const auto& [span, usage] : usages) worth += prices.Of(span) * usage;
    return worth;
  }
  double UsageAt(int moment) const {
    double sum = 0;
    for (const auto& [span, usage] : usages) sum += span.Holds(moment) ? usage : 0;
    return sum;
  }

  std::vector<std::pair<Variable, int>> values;
  double cost = 0;
  std::vector<std::pair<Span, double>> usages;
  bool is_taken = false;
};

Candidate::Candidate(const Model& model, Assignment values)
    : model_(&model),
      values_(std::move(values)),
      cost_(model.CostOf(values_)),
      excess_(model.Excess(values_)) {}

void Candidate::Assign(const Assignment& values) {
  const double before = cost_;
  for (Part& part : PartsOf(values)) Toggle(part);
  if (std::max(before, cost_) >= kCeiling) cost_ = model_->CostOf(values_);
}

void Candidate::Mix(const Assignment& other, const Prices& prices) {
  std::vector<Part> parts = PartsOf(other);
  const auto before = Rank();
  double highest = cost_;
  for (Part& part : parts) {
    highest += std::max(0.0, part.cost);
    if (part.cost + part.Worth(prices) < 0) Toggle(part);
  }
  MakeFit(parts);
  TakeSavings(parts, prices);
  if (highest >= kCeiling) cost_ = model_->CostOf(values_);  // The sums were not exact.
  if (Rank() <= before) return;
  // It got worse. Undo all, and take only the parts that are a gain by themselves.
  for (Part& part : parts) {
    if (part.is_taken) Toggle(part);
  }
  cost_ = before.second;
  TakeSavings(parts, prices);
  if (highest >= kCeiling) cost_ = model_->CostOf(values_);
}

std::vector<Candidate::Part> Candidate::PartsOf(const Assignment& other) const {
  std::vector<Part> parts;
  std::vector<bool> is_seen(values_.size());
  for (Variable first = 0; first < values_.size(); ++first) {
    if (values_[first] == other[first] || is_seen[first]) continue;
    Part& part = parts.emplace_back(Part{.values = {{first, other[first]}}});
    is_seen[first] = true;
    for (size_t i = 0; i < part.values.size(); ++i) {
      const auto [v, value] = part.values[i];
      const Model::Choice& choice = model_->variables[v];
      part.cost += choice.costs[value] - choice.costs[values_[v]];
      for (const auto& [span, usages] : choice.loads) {
        const double more = usages[value] - usages[values_[v]];
        if (more != 0) part.usages.emplace_back(span, more);
      }
      for (const Arc& arc : choice.arcs) {
        const Variable w = arc.other;
        const bool differs = values_[w] != other[w];
        if (!differs || arc.is_row) {
          part.cost += arc.Cost(value, other[w]) - arc.Cost(values_[v], values_[w]);
        }
        if (!differs || is_seen[w]) continue;
        is_seen[w] = true;
        part.values.emplace_back(w, other[w]);
      }
    }
  }
  return parts;
}

void Candidate::Toggle(Part& part) {
  for (auto& [v, value] : part.values) std::swap(values_[v], value);
  cost_ += std::exchange(part.cost, -part.cost);
  for (auto& [span, usage] : part.usages) excess_.Add(span, std::exchange(usage, -usage));
  part.is_taken = !part.is_taken;
}

// Toggles parts until all fits, each at most once, always the cheapest relief for the peak.
void Candidate::MakeFit(std::vector<Part>& parts) {
  std::vector<std::pair<Part*, double>> reliefs;
  reliefs.reserve(parts.size());
  for (Part& part : parts) reliefs.emplace_back(&part, 0);
  for (int moment = -1; !fits() && !reliefs.empty();) {
    if (moment < 0 || excess_.At(moment) <= 0) {
      moment = excess_.PeakMoment();
      for (auto& [part, relief] : reliefs) relief = -part->UsageAt(moment);
    }
    const double needed = excess_.At(moment);
    const auto best = std::ranges::min_element(reliefs, {}, [&](const auto& entry) {
      return entry.second > 0 ? entry.first->cost / std::min(entry.second, needed) : kInfinity;
    });
    if (best->second <= 0) return;
    Toggle(*best->first);
    *best = reliefs.back();
    reliefs.pop_back();
  }
}

// Toggles the parts that save cost and still fit, those that save most for their memory first.
void Candidate::TakeSavings(std::vector<Part>& parts, const Prices& prices) {
  std::vector<std::pair<double, Part*>> savers;
  for (Part& part : parts) {
    if (part.cost < 0) savers.emplace_back(part.Worth(prices) / -part.cost, &part);
  }
  std::ranges::sort(savers);
  for (const auto& [ratio, part] : savers) {
    const auto before = Rank();
    Toggle(*part);
    if (Rank() > before) Toggle(*part);
  }
}

}  // namespace meshplan::strategies

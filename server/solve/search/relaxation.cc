#include "server/solve/search/relaxation.h"

#include <algorithm>
#include <limits>

#include "core/solver/primitives/min_plus.h"

namespace meshplan::strategies {

namespace {

constexpr double kExcluded = 1e30;  // Beyond any cost with its price, and well within floats.

}  // namespace

Relaxation::Relaxation(const Model& model) : model_(&model), starts_{0} {
  for (const Model::Link& link : model.links) {
    starts_.push_back(starts_.back() + link.matrix->columns);
    starts_.push_back(starts_.back() + link.matrix->rows);
  }
  messages_.resize(starts_.back());
  for (Variable v = 0; v < model.size(); ++v) {
    const std::vector<Arc>& arcs = model.variables[v].arcs;
    const size_t later = std::ranges::count_if(arcs, [&](const Arc& arc) { return arc.other > v; });
    shares_.push_back(1.0 / std::max({later, arcs.size() - later, size_t{1}}));
    costs_.push_back(model.variables[v].costs);
  }
}

void Relaxation::SetPrices(const Prices& prices) {
  size_t most_loads = 0;
  for (Variable v = 0; v < model_->size(); ++v) {
    most_loads = std::max(most_loads, model_->variables[v].loads.size());
    costs_[v] = model_->variables[v].costs;
    model_->variables[v].Charge(prices, costs_[v]);
  }
  worth_of_room_ = prices.WorthOf(model_->room);
  longest_sum_ = model_->size() + model_->links.size() + prices.size() + most_loads;
}

void Relaxation::Restrict(Variable v, const std::vector<bool>& allowed) {
  for (int value = 0; value < allowed.size(); ++value) {
    if (!allowed[value]) costs_[v][value] = std::max(costs_[v][value], kExcluded);
  }
}

Assignment Relaxation::Sweep() {
  for (Variable v = model_->size() - 1; v >= 0; --v) Send(v, false);
  Assignment values(model_->size());
  for (Variable v = 0; v < model_->size(); ++v) {
    values[v] = Choose(v, values);
    Send(v, true);
  }
  return values;
}

void Relaxation::Send(Variable v, bool forward) {
  const Model::Choice& choice = model_->variables[v];
  const int size = choice.size();
  belief_.assign(costs_[v].begin(), costs_[v].end());
  for (const Arc& arc : choice.arcs) {
    const float* message = To(arc, true);
    for (int i = 0; i < size; ++i) belief_[i] += message[i];
  }
  const float least = std::ranges::min(belief_), share = static_cast<float>(shares_[v]);
  outgoing_.resize(size);
  for (const Arc& arc : choice.arcs) {
    if ((arc.other > v) != forward) continue;
    const float* back = To(arc, true);
    for (int i = 0; i < size; ++i) outgoing_[i] = share * (belief_[i] - least) - back[i];
    const Matrix& matrix = *arc.matrix;
    const absl::Span<float> message(To(arc, false), arc.is_row ? matrix.columns : matrix.rows);
    MinPlus(outgoing_.data(), (arc.is_row ? matrix.rounded : matrix.transposed).data(), 1, size,
            static_cast<int>(message.size()), message.data());
    const float lowest = std::ranges::min(message);
    for (float& entry : message) entry -= lowest;
  }
}

int Relaxation::Choose(Variable v, const Assignment& earlier) {
  const size_t size = costs_[v].size();
  belief_.assign(costs_[v].begin(), costs_[v].end());
  for (const Arc& arc : model_->variables[v].arcs) {
    const Table& costs = arc.is_row ? arc.matrix->transposed : arc.matrix->rounded;
    const float* term = arc.other < v ? &costs[earlier[arc.other] * size] : To(arc, true);
    for (int i = 0; i < size; ++i) belief_[i] += term[i];
  }
  return std::ranges::min_element(belief_) - belief_.begin();
}

std::vector<double> Relaxation::Belief(Variable v) const {
  std::vector<double> belief = costs_[v];
  for (const Arc& arc : model_->variables[v].arcs) {
    const float* message = To(arc, true);
    for (int i = 0; i < belief.size(); ++i) belief[i] += message[i];
  }
  return belief;
}

Residual Relaxation::Rest() const {
  Residual residual;
  residual.variables.resize(model_->size());
  residual.links.resize(model_->links.size());
  residual.bound = Split(&residual);
  return residual;
}

// Each variable hands a share of its belief to each link with a later one, and keeps the rest.
double Relaxation::Split(Residual* residual) const {
  // No cost, price or message is negative, so each sum's rounding is a small part of that sum.
  const double error = 4 * std::numeric_limits<double>::epsilon() * (longest_sum_ + 8);
  const double low = 1 - error, high = 1 + error;
  double bound = low * model_->fixed_cost - high * worth_of_room_;
  std::vector<double> entries;
  const auto take_least = [&](std::vector<Table> Residual::* tables, int index) {
    const double least = std::ranges::min(entries);
    bound += least;
    if (!residual) return;
    Table& rest = (residual->*tables)[index];
    rest.resize(entries.size());
    std::ranges::transform(entries, rest.begin(), [&](double entry) { return entry - least; });
  };
  for (Variable v = 0; v < model_->size(); ++v) {
    const std::vector<double> belief = Belief(v);
    int handed = 0;
    for (const Arc& arc : model_->variables[v].arcs) {
      if (arc.other < v) continue;
      ++handed;
      const float *own = To(arc, true), *theirs = To(arc, false);
      const int size = model_->variables[arc.other].size();
      entries.resize(arc.matrix->costs.size());
      for (int i = 0; i < belief.size(); ++i) {
        const double added = low * shares_[v] * belief[i] - high * own[i];
        for (int j = 0; j < size; ++j) {
          entries[arc.Index(i, j)] = low * arc.Cost(i, j) + added - high * theirs[j];
        }
      }
      take_least(&Residual::links, arc.link);
    }
    entries = belief;
    for (double& entry : entries) entry *= low * std::max(0.0, 1 - handed * shares_[v]);
    take_least(&Residual::variables, v);
  }
  return bound;
}

}  // namespace meshplan::strategies

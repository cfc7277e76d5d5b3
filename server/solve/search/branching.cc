#include "server/solve/search/branching.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "server/solve/search/candidate.h"

namespace meshplan::strategies {
namespace {

// The search branches on the variable with the highest score. This adds to the score of each
// variable that differs in two assignments, by how much cost depends on that difference.
void AddBranchScores(const Model& model, const Prices& prices, const Assignment& a,
                     const Assignment& b, std::vector<double>& scores) {
  // Elimination settles most differences in links, but none in memory.
  constexpr double kLinkWeight = 1e-3;
  for (Variable v = 0; v < model.size(); ++v) {
    if (a[v] == b[v]) continue;
    scores[v] += 1;
    for (const auto& [span, usages] : model.variables[v].loads) {
      scores[v] += prices.Of(span) * std::abs(usages[a[v]] - usages[b[v]]);
    }
    for (const Arc& arc : model.variables[v].arcs) {
      const int x = a[arc.other], y = b[arc.other];
      scores[v] += kLinkWeight * std::abs(arc.Cost(a[v], y) + arc.Cost(b[v], x) -
                                          arc.Cost(a[v], x) - arc.Cost(b[v], y));
    }
  }
}

}  // namespace

void Branching::Step(const Relaxation& relaxation, const Prices& prices) {
  if (!relaxation_) {
    relaxation_ = relaxation;
    open_.push({.bound = incumbent_.bound(), .prices = prices});
  }
  if (!open_.empty()) {
    Branch branch = open_.top();
    open_.pop();
    Explore(std::move(branch));
  }
  incumbent_.RaiseBound(open_.empty() ? kInfinity : open_.top().bound);
}

std::vector<std::vector<bool>> Branching::Allowed(const Branch& branch) const {
  std::vector<std::vector<bool>> allowed;
  allowed.reserve(model_.size());
  for (const Model::Choice& choice : model_.variables) allowed.emplace_back(choice.size(), true);
  for (const auto& [v, value, has_value] : branch.decisions) {
    if (has_value) allowed[v].assign(allowed[v].size(), false);
    allowed[v][value] = has_value;
  }
  return allowed;
}

// False only if nothing fits, and exact once each variable has one value.
bool Branching::CanFit(const std::vector<std::vector<bool>>& allowed) const {
  Tally usage(model_.room.size());
  for (Variable v = 0; v < model_.size(); ++v) {
    for (const auto& [span, usages] : model_.variables[v].loads) {
      double least = kInfinity;
      for (int value = 0; value < usages.size(); ++value) {
        if (allowed[v][value]) least = std::min(least, usages[value]);
      }
      usage.Add(span, least);
    }
  }
  return std::ranges::equal(std::move(usage).ByMoment(), model_.room, std::less_equal());
}

void Branching::Explore(Branch branch) {
  constexpr int kSweeps = 32, kSweepsPerBound = 8;
  constexpr double kFirstStep = 0.2;
  constexpr double kMessageBytes = 256e6;  // For all open branches.
  const std::vector<std::vector<bool>> allowed = Allowed(branch);
  if (incumbent_.Prunes(branch.bound) || !CanFit(allowed)) return;
  std::vector<Variable> undecided;
  Assignment values;
  for (Variable v = 0; v < model_.size(); ++v) {
    if (std::ranges::count(allowed[v], true) > 1) undecided.push_back(v);
    values.push_back(std::find(allowed[v].begin(), allowed[v].end(), true) - allowed[v].begin());
  }
  if (undecided.empty()) return incumbent_.Offer(Candidate(model_, values));

  if (branch.messages) relaxation_->set_messages(*branch.messages);
  std::vector<double> scores(model_.size());
  PriceSteps steps;
  for (int sweep = 1; sweep <= kSweeps && incumbent_.TimeLeft() > absl::ZeroDuration(); ++sweep) {
    relaxation_->SetPrices(branch.prices);
    for (const Decision& decision : branch.decisions) {
      relaxation_->Restrict(decision.variable, allowed[decision.variable]);
    }
    const Candidate candidate(model_, relaxation_->Sweep());
    incumbent_.Offer(candidate);
    if (sweep % kSweepsPerBound == 0) branch.bound = std::max(branch.bound, relaxation_->Bound());
    if (incumbent_.Prunes(branch.bound)) return;
    if (sweep == kSweeps) break;
    if (sweep > kSweeps / 4)
      AddBranchScores(model_, branch.prices, values, candidate.values(), scores);
    values = candidate.values();
    steps.Take(candidate.excess(), kFirstStep * (kSweeps - sweep) / kSweeps, branch.prices);
  }
  if (incumbent_.TimeLeft() > absl::ZeroDuration()) {
    const auto [bound, best] =
        relaxation_->Rest().Eliminate(model_, std::min(incumbent_.cost(), kCeiling));
    branch.bound = std::max(branch.bound, bound);
    if (best) incumbent_.Offer(Candidate(model_, *best));
    if (!best || incumbent_.Prunes(branch.bound)) return;
    AddBranchScores(model_, branch.prices, values, *best, scores);
    values = *best;
  }
  // Where the sweeps agree, the differences from the incumbent decide.
  if (const auto best = incumbent_.values())
    AddBranchScores(model_, branch.prices, values, *best, scores);

  const Variable v = std::ranges::max(undecided, {}, [&](Variable w) { return scores[w]; });
  if (!allowed[v][values[v]]) {
    values[v] = std::find(allowed[v].begin(), allowed[v].end(), true) - allowed[v].begin();
  }
  const Table& messages = relaxation_->messages();
  if (open_.size() * messages.size() * sizeof(float) < kMessageBytes) {
    branch.messages = std::make_shared<const Table>(messages);
  }
  branch.decisions.push_back({v, values[v], false});
  open_.push(branch);
  branch.decisions.back().has_value = true;
  open_.push(std::move(branch));
}

}  // namespace meshplan::strategies

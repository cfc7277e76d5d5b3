#include "core/solver/pipeline.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <span>
#include <tuple>
#include <utility>

#include "core/base/tuning.h"

namespace meshplan {
namespace {

void KeepMore(Cost& cost, double times) { cost.resident += times * cost.kept; }

Problem WithInFlight(Problem problem, double in_flight) {
  for (Subproblem& subproblem : problem.subproblems) {
    for (std::vector<Term>& terms : subproblem.variants) {
      for (Term& term : terms) KeepMore(term.unit, in_flight - 1);
    }
  }
  return problem;
}

// How runs of stages weigh on the meshes. A round is one run of each mesh.
class Loads {
 public:
  Loads(absl::Span<const double> capacities, absl::Span<const int> route)
      : capacities_(capacities),
        route_(route),
        runs_(route.size()),
        meshes_(capacities.size()),
        rounds_(route.size() / capacities.size()) {}

  void Set(int run, double load) {
    load /= capacities_[route_[run]];
    const double before = std::exchange(runs_[run], load);
    meshes_[route_[run]] += load - before;
    run_squares_ += load * load - before * before;
    const size_t round = run / meshes_.size();
    rounds_[round] =
        std::ranges::max(std::span(runs_).subspan(round * meshes_.size(), meshes_.size()));
  }

  // Meshes wait for their neighbours after each pass, so a round takes about as long as its
  // heaviest run. The spreads of the meshes and of the runs lead out of a tie.
  double Unevenness(double total) const {
    const double rounds = std::accumulate(rounds_.begin(), rounds_.end(), 0.0);
    const double spread = std::inner_product(meshes_.begin(), meshes_.end(), meshes_.begin(), 0.0);
    return rounds + (spread + run_squares_ / 2) / total / 10;
  }

 private:
  absl::Span<const double> capacities_;
  absl::Span<const int> route_;
  std::vector<double> runs_, meshes_;
  std::vector<double> rounds_;  // The heaviest run of each.
  double run_squares_ = 0;
};

std::vector<double> Relative(std::vector<double> budgets) {
  const double most = std::ranges::max(budgets);
  for (double& each : budgets) each = each == most ? 1 : std::max(each / most, 1e-3);
  return budgets;
}

// By mesh.
std::vector<std::vector<int>> StagesOf(const Problem& problem, absl::Span<const int> cuts,
                                       const Route& route) {
  std::vector<std::vector<int>> stages(std::ranges::max(route) + 1);
  for (int stage = 0; stage < problem.stages.size(); ++stage) {
    stages[route[std::ranges::upper_bound(cuts, stage) - cuts.begin()]].push_back(stage);
  }
  return stages;
}

// Some stages as a problem of their own. Where others are left out, a stage without cost passes
// from any output to any input.
Problem PartOf(const Problem& problem, absl::Span<const int> stages) {
  Problem part;
  std::map<int, int> indices;
  int outputs = 1, next = 0;
  const auto pass_to = [&](int inputs) {
    part.stages.push_back(static_cast<int>(part.subproblems.size()));
    part.subproblems.push_back({.graph = {.domains = {outputs, inputs}}, .variants = {{}}});
  };
  for (int stage : stages) {
    const Subproblem& own = problem.subproblems[problem.stages[stage]];
    if (std::exchange(next, stage + 1) != stage) pass_to(own.graph.domains[kInput]);
    const auto [index, is_new] =
        indices.try_emplace(problem.stages[stage], part.subproblems.size());
    if (is_new) part.subproblems.push_back(own);
    part.stages.push_back(index->second);
    outputs = own.graph.domains[kOutput];
  }
  if (outputs > 1) pass_to(1);
  return part;
}

Solution FastestOrSmallest(Search& search, double budget) {
  std::optional<Solution> solution = search.Fastest(budget).solution;
  return solution ? *std::move(solution) : search.Smallest();
}

}  // namespace

std::vector<int> BalancedCuts(absl::Span<const double> weights, absl::Span<const double> capacities,
                              const Route& route) {
  const int runs = static_cast<int>(route.size()), size = static_cast<int>(weights.size());
  std::vector<double> before(size + 1);
  std::partial_sum(weights.begin(), weights.end(), before.begin() + 1);
  std::vector<int> borders(runs + 1, size);
  borders[0] = 0;
  double all = 0, earlier = 0;
  for (int mesh : route) all += capacities[mesh];
  for (int run = 1; run < runs; ++run) {
    earlier += capacities[route[run - 1]];
    const auto even =
        std::ranges::lower_bound(before, before.back() * earlier / all) - before.begin();
    borders[run] = std::clamp<int>(even, borders[run - 1] + 1, size - (runs - run));
  }
  const auto load = [&](int run) { return before[borders[run + 1]] - before[borders[run]]; };
  Loads loads(capacities, route);
  for (int run = 0; run < runs; ++run) loads.Set(run, load(run));
  double least = loads.Unevenness(before.back());
  // Moving some neighbouring borders together hands stages from a run to a distant one.
  const auto improve = [&](int first, int step) {
    const auto moved = [&](int run) { return before[std::min(borders[run] + step, size)]; };
    if (borders[first - 1] >= borders[first] + step) return false;
    Loads trial = loads;
    trial.Set(first - 1, moved(first) - before[borders[first - 1]]);
    for (int last = first; last < runs; ++last) {
      trial.Set(last, before[borders[last + 1]] - moved(last));
      if (borders[last] + step < borders[last + 1] &&
          trial.Unevenness(before.back()) < least * (1 - 1e-9)) {
        for (int run = first; run <= last; ++run) borders[run] += step;
        loads = std::move(trial);
        least = loads.Unevenness(before.back());
        return true;
      }
      if (last + 1 == runs) break;
      trial.Set(last, moved(last + 1) - moved(last));
    }
    return false;
  };
  for (int step : {1, 2}) {  // A transformer layer is two stages of unequal weight.
    for (bool improved = true; std::exchange(improved, false);) {
      for (int first = 1; first < runs; ++first) {
        while (improve(first, -step) || improve(first, step)) improved = true;
      }
    }
  }
  return {borders.begin() + 1, borders.end() - 1};
}

double PipelineBound(const Problem& problem, double traffic_weight, const Solution& solution,
                     absl::Span<const int> cuts, const Route& route,
                     absl::Span<const double> in_flight, absl::Span<const double> room) {
  double bound = 0;
  for (int mesh = 0; const std::vector<int>& stages : StagesOf(problem, cuts, route)) {
    std::vector<Choice> choices;
    for (int stage : stages)
      KeepMore(choices.emplace_back(solution.choices[stage]).cost, in_flight[mesh] - 1);
    const Solution own(std::move(choices), traffic_weight);
    const Problem part = WithInFlight(PartOf(problem, stages), in_flight[mesh]);
    bound += std::min(Search(part, traffic_weight).Bound(own.peak_bytes + room[mesh++], own),
                      own.seconds);
  }
  return bound;
}

PipelineSearch::PipelineSearch(Problem problem, double traffic_weight,
                               std::vector<double> in_flight, std::vector<double> speeds,
                               Route route, const std::vector<double>& budgets,
                               const std::vector<int>& cuts)
    : in_flight_(std::move(in_flight)),
      speeds_(std::move(speeds)),
      route_(std::move(route)),
      traffic_weight_(traffic_weight),
      problem_(WithInFlight(std::move(problem), in_flight_.front())),
      search_(problem_, traffic_weight),
      seed_(FastestOrSmallest(search_, std::accumulate(budgets.begin(), budgets.end(), 0.0))) {
  const Cost time{.seconds = 1, .traffic_seconds = traffic_weight};
  cuts_ = cuts.empty() ? CutsBy(seed_, time, speeds_) : cuts;
  std::optional<Result> first = Fastest(budgets);
  if (!first) {
    search_.Smallest();  // For its choices.
    first = Fastest(budgets);
  }
  if (!cuts.empty()) return;
  // Meshes that recompute more should get less. If nothing fits, memory decides alone.
  std::vector<int> other =
      first ? CutsBy(first->solution, time, speeds_)
            : CutsBy(seed_, {.resident = 1, .kept = 1, .gradient = 1}, Relative(budgets));
  if (other == cuts_) return;
  std::swap(cuts_, other);
  if (!first) return;
  const std::optional<Result> second = Fastest(budgets);
  if (!second || second->seconds >= first->seconds) cuts_ = std::move(other);
}

std::vector<int> PipelineSearch::CutsBy(const Solution& solution, const Cost& weights,
                                        absl::Span<const double> capacities) const {
  std::vector<double> loads;
  std::vector<int> starts;
  for (int stage = 0; stage < solution.choices.size(); ++stage) {
    if (!problem_.uncut.contains(stage)) {
      starts.push_back(stage);
      loads.push_back(0);
    }
    loads.back() += solution.choices[stage].cost.Dot(weights);
  }
  std::vector<int> cuts = BalancedCuts(loads, capacities, route_);
  for (int& cut : cuts) cut = starts[cut];
  return cuts;
}

std::optional<PipelineSearch::Result> PipelineSearch::Fastest(
    absl::Span<const double> budgets) const {
  const std::vector<std::vector<int>> stages = StagesOf(problem_, cuts_, route_);
  std::vector<Choice> choices(problem_.stages.size());
  std::vector<double> peaks;
  double seconds = 0;
  for (int mesh = 0; mesh < stages.size(); ++mesh) {
    std::optional<Solution> own = FastestOn(mesh, stages[mesh], budgets[mesh]);
    if (!own) return std::nullopt;
    for (size_t i = 0; i < stages[mesh].size(); ++i)
      KeepMore((choices[stages[mesh][i]] = std::move(own->choices[i])).cost, 1 - in_flight_[mesh]);
    peaks.push_back(own->peak_bytes);
    seconds = std::max(seconds, own->seconds / speeds_[mesh]);
  }
  return Result{{std::move(choices), traffic_weight_}, std::move(peaks), seconds};
}

// A mesh's runs form one chain, in which a cut has the seed's placement as its single value.
std::optional<Solution> PipelineSearch::FastestOn(int mesh, absl::Span<const int> stages,
                                                  double budget) const {
  using Kind = std::tuple<int, int, int>;  // The subproblem, and its fixed ends or -1.
  const auto fixed = [&](int stage, Variable end) {
    const bool is_cut = std::ranges::binary_search(cuts_, end == kInput ? stage : stage + 1);
    return is_cut ? seed_.choices[stage].values[end] : -1;
  };
  std::map<Kind, int> kinds;
  Problem chain;
  std::vector<int> firsts;  // By kind: a position in the chain.
  for (int stage : stages) {
    const auto [kind, is_new] = kinds.try_emplace(
        {problem_.stages[stage], fixed(stage, kInput), fixed(stage, kOutput)}, kinds.size());
    if (is_new) firsts.push_back(static_cast<int>(chain.stages.size()));
    chain.stages.push_back(kind->second);
  }
  chain.subproblems.resize(kinds.size());
  Combiner combiner(chain, traffic_weight_);
  for (int position : firsts) {
    for (Choice& choice : search_.combiner().ChoicesOf(stages[position])) {
      bool agrees = true;
      for (Variable end : {kInput, kOutput}) {
        const int value = fixed(stages[position], end);
        if (value >= 0) agrees &= std::exchange(choice.values[end], 0) == value;
      }
      KeepMore(choice.cost, in_flight_[mesh] - in_flight_.front());
      if (agrees) combiner.Add(position, std::move(choice));
    }
  }
  std::optional<Solution> solution =
      combiner.Fastest(budget, kTuning.pipeline_combiner_width).solution;
  for (size_t i = 0; solution && i < stages.size(); ++i) {
    for (Variable end : {kInput, kOutput}) {
      if (fixed(stages[i], end) >= 0) solution->choices[i].values[end] = fixed(stages[i], end);
    }
  }
  return solution;
}

}  // namespace meshplan

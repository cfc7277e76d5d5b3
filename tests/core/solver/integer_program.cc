#include "tests/core/solver/integer_program.h"

#include <algorithm>
#include <limits>
#include <map>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "interfaces/highs_c_api.h"

namespace meshplan {
namespace {

// It has a column for each value of a variable, and one for each entry of a table in each variant.
// A table's entries add up to its variant, and along each of its variables to that one's values.
class IntegerProgram {
 public:
  explicit IntegerProgram(const Problem& problem)
      : stages_(static_cast<int>(problem.stages.size())) {
    std::vector<int> previous = AddChoice(1);
    for (int stage = 0; stage < stages_; ++stage) {
      previous = AddStage(problem.subproblems[problem.stages[stage]], stage, previous);
    }
  }

  std::optional<double> Solve(double traffic_weight, double budget) {
    // One row for the backward of each stage, and one for the update.
    for (int moment = 0; moment <= stages_ && budget < kNoBudget; ++moment) {
      Row& row = rows_.emplace_back(Row{-kInfinity, 1});
      for (int i = 0; i < columns_.size(); ++i) {
        const auto& [is_integer, stage, cost] = columns_[i];
        double bytes = cost.resident + (moment == stages_ ? cost.update : 0);
        bytes += stage > moment || moment == stages_ ? cost.gradient : cost.kept;
        if (stage == moment) bytes += cost.working;
        if (bytes != 0) row.terms.emplace_back(i, bytes / budget);
      }
    }
    std::vector<double> seconds;
    seconds.reserve(columns_.size());
    for (const Column& column : columns_) {
      seconds.push_back(column.cost.seconds + traffic_weight * column.cost.traffic_seconds);
    }
    const double scale = 1e6 / std::ranges::max(seconds);  // Far above its absolute tolerances.

    void* const highs = Highs_create();
    Highs_setBoolOptionValue(highs, "output_flag", 0);
    Highs_setDoubleOptionValue(highs, "mip_rel_gap", 1e-8);
    Highs_setDoubleOptionValue(highs, "mip_feasibility_tolerance", 1e-9);
    for (int i = 0; i < columns_.size(); ++i) {
      Highs_addCol(highs, seconds[i] * scale, 0, 1, 0, nullptr, nullptr);
      if (columns_[i].is_integer) Highs_changeColIntegrality(highs, i, kHighsVarTypeInteger);
    }
    for (const Row& row : rows_) {
      std::vector<HighsInt> indices;
      std::vector<double> factors;
      for (const auto& [index, factor] : row.terms) {
        indices.push_back(index);
        factors.push_back(factor);
      }
      Highs_addRow(highs, row.low, row.high, static_cast<HighsInt>(indices.size()), indices.data(),
                   factors.data());
    }
    Highs_run(highs);
    const HighsInt status = Highs_getModelStatus(highs);
    const double optimum = Highs_getObjectiveValue(highs) / scale;
    Highs_destroy(highs);
    if (status == kHighsModelStatusInfeasible) return std::nullopt;
    CHECK_EQ(status, kHighsModelStatusOptimal);
    return optimum;
  }

 private:
  struct Column {
    bool is_integer = false;
    int stage = 0;
    Cost cost;
  };
  struct Row {
    double low = 0, high = 0;
    std::vector<std::pair<int, double>> terms;
  };

  int AddColumn(Column column) {
    columns_.push_back(column);
    return static_cast<int>(columns_.size()) - 1;
  }

  std::vector<int> AddChoice(size_t options) {
    std::vector<int> columns(options);
    Row& one = rows_.emplace_back(Row{1, 1});
    for (int& column : columns) one.terms.emplace_back(column = AddColumn({.is_integer = true}), 1);
    return columns;
  }

  // Returns the columns of its output.
  std::vector<int> AddStage(const Subproblem& subproblem, int stage,
                            const std::vector<int>& input) {
    const CostGraph& graph = subproblem.graph;
    const std::vector<int> variants = AddChoice(subproblem.variants.size());
    std::vector<std::vector<int>> values = {input};
    for (Variable v = kOutput; v < graph.domains.size(); ++v)
      values.push_back(AddChoice(graph.domains[v]));

    for (int scope = 0; scope < graph.scopes.size(); ++scope) {
      const Scope& variables = graph.scopes[scope];
      std::map<int, Row> sums;  // By the column that they equal.
      for (size_t variant = 0; variant < variants.size(); ++variant) {
        for (int64_t entry = 0; entry < graph.TableSize(variables); ++entry) {
          Cost cost;
          for (const Term& term : subproblem.variants[variant]) {
            if (term.scope == scope) cost.Add(term.unit, (*term.table)[entry]);
          }
          const int column = AddColumn({.stage = stage, .cost = cost});
          sums[variants[variant]].terms.emplace_back(column, 1);
          int64_t rest = entry;
          for (auto v = variables.rbegin(); v != variables.rend(); rest /= graph.domains[*v++]) {
            sums[values[*v][rest % graph.domains[*v]]].terms.emplace_back(column, 1);
          }
        }
      }
      for (auto& [column, row] : sums) {
        row.terms.emplace_back(column, -1);
        rows_.push_back(std::move(row));
      }
    }
    return values[kOutput];
  }

  const int stages_;
  std::vector<Column> columns_;
  std::vector<Row> rows_;
};

}  // namespace

std::optional<double> SolveWithHighs(const Problem& problem, double traffic_weight, double budget) {
  return IntegerProgram(problem).Solve(traffic_weight, budget);
}

}  // namespace meshplan

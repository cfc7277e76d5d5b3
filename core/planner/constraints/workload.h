// A request as the searches share it: its model and its pins, for the whole batch and for each
// number of micro-batches.

#ifndef MESHPLAN_CORE_PLANNER_CONSTRAINTS_WORKLOAD_H_
#define MESHPLAN_CORE_PLANNER_CONSTRAINTS_WORKLOAD_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "core/base/memo.h"
#include "core/lowering/lowering.h"
#include "core/model/build.h"
#include "core/model/model.h"
#include "core/model/rows.h"
#include "core/plan/plan.h"
#include "core/planner/constraints/pins.h"
#include "core/runner/runner.h"

namespace meshplan {

// What a request asks to train: its graph as a model, for each number of micro-batches. It refers
// to the arguments of `Make`. Thread-safe.
class Workload {
 public:
  struct Part {
    Model model;
    Rows rows;
    Pins pins;
  };

  // With `is_standard` the model runs as other stacks run it: as it was written.
  static absl::StatusOr<std::unique_ptr<Workload>> Make(const Graph& graph,
                                                        const PlanOptions& options, Runner& runner,
                                                        bool is_standard);

  const PlanOptions& options() const { return *options_; }
  Runner& runner() const { return *runner_; }
  Timing TimingOn(const Arrangement& arrangement) const;

  // By how much the budget of one mesh is above that of the cluster's smallest device.
  int64_t ExtraBytes(const Mesh& mesh, int index) const;
  // The least budget that a prediction's meshes fit, each with its extra bytes.
  int64_t BudgetFor(const Prediction& prediction, const Mesh& mesh) const;
  // By mesh: how many times faster than the slowest kind of device it runs the model.
  std::vector<double> Speeds(const Arrangement& arrangement) const;

  const Part& whole() const { return whole_; }
  // One of so many micro-batches. The error says why the batch cannot be cut so.
  absl::StatusOr<const Part*> PartOf(int micro_batches);

  // The number of micro-batches for a caller who asks for `wanted`, which divides the rows. It is 1
  // if more would train something else than one batch does, and `why` then says so.
  struct MicroBatching {
    int micro_batches = 1;
    std::string why;
  };
  MicroBatching MicroBatchingFor(int wanted);
  // Which rows interact, if that is why the search does not cut the batch. Otherwise it is empty.
  std::string WhyOneMicroBatch() const;
  // That of the options, or 0 if they leave it to the search.
  int micro_batches() const { return micro_batching_.micro_batches; }

  // Adds what a plan of `part` has besides its training program: that for evaluation, the axes
  // that deal out rows, its useful work, and warnings.
  void Complete(const Part& part, const Layout& layout, Plan& plan) const;

 private:
  Workload(const Graph& graph, const PlanOptions& options, Runner& runner);

  absl::StatusOr<Part> Described(Model model) const;
  absl::StatusOr<Program> Evaluation(const Part& part, const Layout& layout,
                                     const Program& program) const;

  const Graph* graph_;
  const PlanOptions* options_;
  Runner* runner_;
  Rewrites rewrites_;
  Part whole_;
  std::vector<double> speeds_;  // By part of the cluster.
  MicroBatching micro_batching_{0};
  Memo<int, absl::StatusOr<Part>> parts_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_CONSTRAINTS_WORKLOAD_H_

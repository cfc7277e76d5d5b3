// A request as the searches share it: its model and its pins, for the whole batch and for each
// number of micro-batches.

#ifndef MESHPLAN_CORE_PLANNER_CONSTRAINTS_WORKLOAD_H_
#define MESHPLAN_CORE_PLANNER_CONSTRAINTS_WORKLOAD_H_

#include <memory>
#include <string>
#include <utility>
#include <vector>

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
    const Graph* graph = nullptr;  // That of its whole batch.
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
  // By mesh of a prediction: the least budget that it fits, with its extra bytes.
  std::vector<int64_t> NeededBytes(const Prediction& prediction, const Mesh& mesh) const;
  // By mesh: how many times faster it runs the model than the slowest kind of device would with
  // equal rows.
  std::vector<double> Speeds(const Arrangement& arrangement) const;
  // The rows that suit the devices of an arrangement. Empty if they are equal, or must be.
  RowShares RowSharesFor(const Arrangement& arrangement) const;
  // Those of the batch that its program is made for.
  int64_t PlannedRows(const Arrangement& arrangement) const;

  const Part& whole() const { return whole_; }
  // One of so many micro-batches. The error says why the batch cannot be cut so.
  absl::StatusOr<const Part*> PartOf(int micro_batches);
  // The same, of the batch that an arrangement's program is made for.
  absl::StatusOr<const Part*> PartOf(const Arrangement& arrangement);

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
  // that deal out rows, the batch, its useful work, and warnings.
  void Complete(const Part& part, const Layout& layout, Plan& plan) const;

 private:
  Workload(const Graph& graph, const PlanOptions& options, Runner& runner);

  absl::StatusOr<Part> WholeOf(const Graph& graph) const;
  absl::StatusOr<const Part*> PartOf(const Part& whole, int micro_batches);
  absl::StatusOr<Part> Described(Model model, const Graph& graph) const;
  absl::StatusOr<Program> Evaluation(const Part& part, const Layout& layout,
                                     const Program& program) const;

  const Graph* graph_;
  const PlanOptions* options_;
  Runner* runner_;
  Rewrites rewrites_;
  Part whole_;
  std::vector<double> speeds_;  // By part of the cluster.
  MicroBatching micro_batching_{0};
  bool shares_rows_ = false;                                   // They may be unequal.
  Memo<int64_t, absl::StatusOr<Graph>> resized_;               // By their rows.
  Memo<std::pair<int64_t, int>, absl::StatusOr<Part>> parts_;  // By rows and micro-batches.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_CONSTRAINTS_WORKLOAD_H_

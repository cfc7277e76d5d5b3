// Lowers the side values: those that depend on no parameter, such as masks and the count of valid
// labels. They are computed before the segments that read them.

#ifndef MESHPLAN_CORE_LOWERING_PROLOGUE_H_
#define MESHPLAN_CORE_LOWERING_PROLOGUE_H_

#include <tuple>
#include <vector>

#include "core/graph/graph.h"
#include "core/graph/placement.h"
#include "core/model/model.h"

namespace meshplan {

// A side value in the placement that a reader needs. Having no gradient, it is never kBroadcast.
struct Demand {
  Demand(ValueId value, Placement placement);

  ValueId value;
  Placement placement;

  bool operator<(const Demand& other) const {
    return std::tie(value, placement) < std::tie(other.value, other.placement);
  }
};

struct Prologue {
  Graph graph;                 // Its outputs are the demands, in their order.
  std::vector<Demand> inputs;  // For each input of the graph, the model's input that it is.
};

// Both compute side values from the inputs. A split is passed back through the ops that make a
// value, as far as their rules allow, so that no device builds a whole mask.

// That of the whole batch, of which a device holds only the rows that its segments read. It
// communicates where it needs the others, as to count the valid labels.
Prologue LowerBatchPrologue(const Model& batch, const Mesh& mesh, int micro_batches,
                            const std::vector<Demand>& demands);

// That of a micro-batch, which does not communicate. It takes an input with its rows split as far
// as all of its readers agree.
Prologue LowerStagePrologue(const Model& part, const Mesh& mesh,
                            const std::vector<Demand>& demands);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_LOWERING_PROLOGUE_H_

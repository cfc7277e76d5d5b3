// What a pattern of nodes is matched against. A pattern is found from its last node backward.

#ifndef MESHPLAN_CORE_MODEL_FUSION_DATAFLOW_H_
#define MESHPLAN_CORE_MODEL_FUSION_DATAFLOW_H_

#include <algorithm>
#include <vector>

#include "core/graph/graph.h"
#include "core/runner/trace.h"

namespace meshplan {

// Its result has its operand's shape and values, but for rounding.
bool IsCopy(const Node& node);

// It only gives its operand another shape.
bool IsReshape(const Node& node);

// It divides, and rounds a positive quotient down.
bool RoundsQuotient(const Node& node);

class Dataflow {
 public:
  // The nodes have bound arguments. It refers to them and to the trace.
  Dataflow(const std::vector<Node>& nodes, const std::vector<ValueId>& outputs,
           const std::vector<bool>& searched, const Trace& trace);

  const TensorType& type(ValueId value) const { return trace_.values[value].type; }

  bool has_gradient(const std::vector<ValueId>& values) const {
    return std::ranges::any_of(values, [&](ValueId v) { return trace_.values[v].requires_grad; });
  }

  // The node that makes a value, unless that has a rule or draws random numbers.
  const Node* Maker(ValueId value) const { return makers_[value]; }
  bool IsPointwise(const Node& node) const { return trace_.nodes[&node - first_].is_pointwise; }

  // The node that makes a value, if a pattern may include it: it has no rule and no other output,
  // and its first operand is searched, so that nothing writes that before the fused node reads it.
  const Node* Producer(ValueId value) const { return producers_[value]; }

  // The same, if nothing else needs the value.
  const Node* SoleProducer(ValueId value) const {
    return readers_[value] == 1 ? producers_[value] : nullptr;
  }

 private:
  const Trace& trace_;
  const Node* first_;
  std::vector<const Node*> makers_, producers_;  // By ValueId.
  std::vector<int> readers_;                     // The same.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_FUSION_DATAFLOW_H_

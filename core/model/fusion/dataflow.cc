#include "core/model/fusion/dataflow.h"

#include <string_view>

#include "absl/algorithm/container.h"
#include "core/sharding/rule.h"

namespace meshplan {

bool IsCopy(const Node& node) {
  constexpr std::string_view kOps[] = {"aten._to_copy", "aten.alias", "aten.clone",
                                       "aten.contiguous", "aten.to"};
  return absl::c_linear_search(kOps, node.op);
}

bool IsReshape(const Node& node) {
  constexpr std::string_view kOps[] = {"aten._unsafe_view", "aten.flatten",   "aten.reshape",
                                       "aten.squeeze",      "aten.unflatten", "aten.unsqueeze",
                                       "aten.view"};
  return absl::c_linear_search(kOps, node.op);
}

bool RoundsQuotient(const Node& node) {
  return node.op == "aten.floor_divide" ||
         (node.op == "aten.div" && Call{node}.Has("rounding_mode"));
}

Dataflow::Dataflow(const std::vector<Node>& nodes, const std::vector<ValueId>& outputs,
                   const std::vector<bool>& searched, const Trace& trace)
    : trace_(trace),
      first_(nodes.data()),
      makers_(searched.size()),
      producers_(searched.size()),
      readers_(searched.size()) {
  for (ValueId output : outputs) ++readers_[output];
  for (const Node& node : nodes) {
    const std::vector<ValueId> operands = node.Operands();
    for (ValueId operand : operands) ++readers_[operand];
    for (ValueId output : node.outputs) {
      if (!node.rule && !trace.nodes[&node - first_].is_random) makers_[output] = &node;
    }
    if (node.outputs.size() == 1 && !node.rule && !operands.empty() && searched[operands.front()]) {
      producers_[node.outputs.front()] = &node;
    }
  }
}

}  // namespace meshplan

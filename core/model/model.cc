#include "core/model/model.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "core/base/status.h"

namespace meshplan {

bool Model::IsReadAfter(ValueId value, NodeId id) const {
  return std::ranges::count(graph.outputs, value) > 0 ||
         (!readers[value].empty() && readers[value].back() > id);
}

Call Model::CallOf(NodeId id) const {
  Call call{graph.nodes[id]};
  for (ValueId operand : call.node.Operands()) call.operands.push_back(type(operand).dimensions());
  for (ValueId output : call.node.outputs) call.outputs.push_back(type(output).dimensions());
  if (!call.outputs.empty()) call.dtype = type(call.node.outputs.front()).dtype;
  return call;
}

int64_t ExpertCount(const Model& model) {
  int64_t count = 0;
  for (NodeId id = 0; id < model.rules.size(); ++id) {
    if (const std::optional<int> first = model.rules[id].first_of_experts) {
      count = std::gcd(count, model.type(model.graph.nodes[id].Operands()[*first]).shape[0]);
    }
  }
  return count;
}

int64_t ChoiceCount(const Model& model) {
  const auto experts = std::ranges::find(model.graph.nodes, kRoutedExpertsOp, &Node::op);
  return experts == model.graph.nodes.end() ? 0 : model.type(experts->Operands()[1]).shape[1];
}

std::vector<std::string> MissingRuleWarnings(const Model& model) {
  std::map<std::string_view, std::vector<NodeId>> nodes;
  for (NodeId id = 0; id < model.graph.nodes.size(); ++id) {
    const Node& node = model.graph.nodes[id];
    // A model's own code that only prepares the batch is meant to run whole.
    const bool prepares = node.is_custom() && !model.partition.searched[node.outputs.front()];
    if (!model.has_rule[id] && !prepares) nodes[node.op].push_back(id);
  }
  std::vector<std::string> warnings;
  warnings.reserve(nodes.size());
  for (const auto& [op, ids] : nodes) {
    warnings.push_back(
        absl::StrCat(op, " has no sharding rule, so every device runs all of it: node ",
                     Quoted(model.graph.nodes[ids.front()].name),
                     ids.size() > 1 ? absl::StrCat(" and ", ids.size() - 1, " more") : ""));
  }
  return warnings;
}

}  // namespace meshplan

#include "core/model/model.h"

#include "absl/strings/str_cat.h"
#include "core/base/status.h"

namespace meshplan {

Call Model::CallOf(NodeId id) const {
  Call call{graph.nodes[id]};
  for (ValueId operand : call.node.Operands()) call.operands.push_back(type(operand).dimensions());
  for (ValueId output : call.node.outputs) call.outputs.push_back(type(output).dimensions());
  if (!call.outputs.empty()) call.dtype = type(call.node.outputs.front()).dtype;
  return call;
}

std::vector<std::string> MissingRuleWarnings(const Model& model) {
  std::map<std::string_view, std::vector<NodeId>> nodes;
  for (NodeId id = 0; id < model.graph.nodes.size(); ++id) {
    if (!model.has_rule[id]) nodes[model.graph.nodes[id].op].push_back(id);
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

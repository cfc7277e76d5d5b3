#include "core/graph/builder.h"

#include <utility>

#include "core/base/status.h"

namespace meshplan {

ValueId GraphBuilder::Value(std::string_view name) {
  const auto [entry, is_new] = values_.try_emplace(name);
  if (is_new) entry->second = graph_.AddValue(entry->first);
  return entry->second;
}

void GraphBuilder::AddInput(Input input) {
  input.type.DropContiguousStrides();
  graph_.inputs.push_back(std::move(input));
}

void GraphBuilder::AddNode(Node node) {
  if (node.outputs.empty()) node.outputs = {Value(node.name)};
  if (node.rule) {
    for (TensorType& type : node.rule->outputs) type.DropContiguousStrides();
  }
  graph_.nodes.push_back(std::move(node));
}

void GraphBuilder::AddOutput(std::string_view name) { graph_.outputs.push_back(Value(name)); }

void GraphBuilder::AddFixedArgument(FixedArgument argument) {
  graph_.fixed_arguments.push_back(std::move(argument));
}

absl::StatusOr<Graph> GraphBuilder::Build(const GraphLimits& limits) && {
  RETURN_IF_ERROR(ValidateGraph(graph_, limits));
  return std::move(graph_);
}

}  // namespace meshplan

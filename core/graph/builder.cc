#include "core/graph/builder.h"

#include <utility>

#include "core/graph/status.h"

namespace meshplan {
namespace {

// `type` has not been validated yet.
bool HasContiguousStrides(const TensorType& type) {
  if (type.strides.size() != type.shape.size()) return false;
  int64_t stride = 1;
  for (int dim = type.rank() - 1; dim >= 0; --dim) {
    if (type.strides[dim] != stride) return false;
    if (__builtin_mul_overflow(stride, type.shape[dim], &stride)) return false;
  }
  return stride > 0;
}

}  // namespace

ValueId GraphBuilder::Value(std::string_view name) {
  const auto [entry, is_new] = values_.try_emplace(name);
  if (is_new) entry->second = graph_.AddValue(entry->first);
  return entry->second;
}

void GraphBuilder::AddInput(Input input) {
  if (HasContiguousStrides(input.type)) input.type.strides.clear();
  graph_.inputs.push_back(std::move(input));
}

void GraphBuilder::AddNode(Node node) {
  if (node.outputs.empty()) node.outputs = {Value(node.name)};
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

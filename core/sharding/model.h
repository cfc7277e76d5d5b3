#ifndef MESHPLAN_CORE_SHARDING_MODEL_H_
#define MESHPLAN_CORE_SHARDING_MODEL_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/graph/partition.h"
#include "core/graph/runner.h"
#include "core/graph/trace.h"
#include "core/sharding/rule.h"
#include "core/sharding/strategy.h"

namespace meshplan {

// A graph with all that is known about it before a mesh is chosen.
struct Model {
  Graph graph;  // Normalized, with bound arguments. Value i is input i, as far as those go.
  Trace trace;
  Partition partition;
  std::vector<Rule> rules;     // By NodeId.
  std::vector<bool> has_rule;  // By NodeId. A node without one has a rule that splits nothing.
  std::vector<std::vector<BlockCounts>> value_blocks;   // By ValueId and dimension.
  std::vector<std::vector<BlockCounts>> factor_blocks;  // By NodeId and factor.
  std::vector<std::vector<NodeId>> readers;  // By ValueId: a node for each time that it is read.
  std::vector<bool> reads_batch;             // By ValueId: it depends on a user input.

  const TensorType& type(ValueId value) const { return trace.values[value].type; }
  bool requires_grad(ValueId value) const { return trace.values[value].requires_grad; }
  StorageId storage(ValueId value) const { return trace.values[value].storage; }
  Call CallOf(NodeId id) const;

  // The input that is this value, or null.
  const Input* input(ValueId value) const {
    return value < graph.inputs.size() ? &graph.inputs[value] : nullptr;
  }
};

absl::StatusOr<Model> BuildModel(const Graph& graph, Runner& runner);

// One for each op without a rule.
std::vector<std::string> MissingRuleWarnings(const Model& model);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SHARDING_MODEL_H_

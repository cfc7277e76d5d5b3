// A model is the graph that the search works on, with the facts about it that hold on any mesh.
// `BuildModel` makes one, and nothing changes it afterwards.

#ifndef MESHPLAN_CORE_MODEL_MODEL_H_
#define MESHPLAN_CORE_MODEL_MODEL_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/graph/graph.h"
#include "core/model/partition.h"
#include "core/program/program.h"
#include "core/runner/trace.h"
#include "core/sharding/rule.h"
#include "core/sharding/strategy.h"

namespace meshplan {

struct Model;

// How a model stands for one of the equal parts of another's batch.
struct MicroBatch {
  struct Source {
    ValueId value = 0;         // Of the whole model: an input, or a side value.
    std::optional<Split> cut;  // Without one, every part gets all of it.
  };

  const Model* whole = nullptr;
  int count = 1;
  int64_t rows = 1;                           // Of each part.
  std::vector<Source> inputs;                 // By input.
  std::vector<std::optional<Split>> outputs;  // By output: its rows, if it has any.
};

// A graph with all that is known about it before a mesh is chosen.
struct Model {
  Graph graph;  // Normalized, with bound arguments. Value i is input i, as far as those go.
  Trace trace;
  Partition partition;
  std::vector<Rule> rules;     // By NodeId.
  std::vector<bool> has_rule;  // By NodeId. A node without one has a rule that splits nothing.
  std::vector<std::vector<BlockCounts>> value_blocks;   // By ValueId and dimension.
  std::vector<std::vector<BlockCounts>> factor_blocks;  // By NodeId and factor.
  std::vector<bool> is_pure;                            // By NodeId, as `PureNodes` says.
  std::vector<std::optional<NodeId>> producers;         // By ValueId. An input has none.
  std::vector<std::vector<NodeId>> readers;  // By ValueId: a node for each time that it is read.
  std::vector<bool> reads_batch;             // By ValueId: it depends on a user input.
  std::vector<bool> of_experts;  // By ValueId: a parameter of routed experts, or a view of one.

  std::map<NodeId, std::shared_ptr<const Model>>
      backwards;  // Of the nodes that have a backward graph.

  std::optional<Precision> precision;  // The graph's parameters then have the dtypes of their use.
  bool starts_with_gradients = false;  // As in a program.
  std::optional<MicroBatch> part;
  std::shared_ptr<const Symbols> symbols;  // Null if all batches have one size.

  int micro_batches() const { return part ? part->count : 1; }

  const TensorType& type(ValueId value) const { return trace.values[value].type; }
  bool requires_grad(ValueId value) const { return trace.values[value].requires_grad; }
  StorageId storage(ValueId value) const { return trace.values[value].storage; }
  Call CallOf(NodeId id) const;
  bool IsReadAfter(ValueId value, NodeId id) const;  // By a later node, or as an output.

  // The input that is this value, or null.
  const Input* input(ValueId value) const {
    return value < graph.inputs.size() ? &graph.inputs[value] : nullptr;
  }
};

// The greatest number that divides that of the experts in each layer. 0 if it has none.
int64_t ExpertCount(const Model& model);

// How many experts a token chooses in the first layer that has them. 0 if there is none.
int64_t ChoiceCount(const Model& model);

// One for each op without a rule.
std::vector<std::string> MissingRuleWarnings(const Model& model);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_MODEL_H_

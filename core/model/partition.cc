#include "core/model/partition.h"

#include <iterator>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"

namespace meshplan {
namespace {

bool IsSearched(const Node& node, const std::vector<bool>& searched) {
  return absl::c_any_of(node.Operands(), [&](ValueId operand) { return searched[operand]; });
}

// For each value, the last node that reads it; past the end for the loss, and -1 for none.
std::vector<NodeId> LastReaders(const Graph& graph) {
  std::vector<NodeId> last(graph.value_names.size(), -1);
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    for (ValueId operand : graph.nodes[id].Operands()) last[operand] = id;
  }
  last[graph.outputs.front()] = static_cast<NodeId>(graph.nodes.size());
  return last;
}

void ListParameters(const Graph& graph, const std::vector<bool>& is_parameter,
                    Partition& partition) {
  std::vector<const Partition::Segment*> last_reader(is_parameter.size());
  for (Partition::Segment& segment : partition.segments) {
    for (NodeId id : segment.nodes) {
      for (ValueId operand : graph.nodes[id].Operands()) {
        if (!is_parameter[operand] || last_reader[operand] == &segment) continue;
        if (last_reader[operand]) partition.tied[operand] = true;
        last_reader[operand] = &segment;
        segment.parameters.push_back(operand);
      }
    }
  }
}

}  // namespace

std::vector<bool> SearchedValues(const Graph& graph) {
  std::vector<bool> searched(graph.value_names.size());
  for (const Input& input : graph.inputs) {
    searched[input.value] = input.kind == InputKind::kParameter;
  }
  for (const Node& node : graph.nodes) {
    if (!IsSearched(node, searched)) continue;
    for (ValueId output : node.outputs) searched[output] = true;
  }
  return searched;
}

Partition PartitionGraph(const Graph& graph, const Trace& trace) {
  Partition partition{.searched = SearchedValues(graph)};
  partition.tied.resize(graph.value_names.size());
  std::vector<bool> is_parameter(graph.value_names.size());
  absl::flat_hash_set<StorageId> parameter_storages;
  for (const Input& input : graph.inputs) {
    if (input.kind != InputKind::kParameter) continue;
    is_parameter[input.value] = true;
    parameter_storages.insert(trace.values[input.value].storage);
  }

  const std::vector<NodeId> last_reader = LastReaders(graph);
  std::vector<Partition::Segment>& segments = partition.segments;
  segments.emplace_back();
  absl::flat_hash_set<ValueId> live;
  bool has_weight = false;
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    const Node& node = graph.nodes[id];
    if (!IsSearched(node, partition.searched)) {
      partition.side_nodes.push_back(id);
      continue;
    }
    partition.searched_nodes.push_back(id);
    segments.back().nodes.push_back(id);
    for (ValueId operand : node.Operands()) {
      has_weight |= is_parameter[operand] && trace.values[operand].type.rank() >= 2;
      if (last_reader[operand] == id) live.erase(operand);
    }
    for (ValueId output : node.outputs) {
      if (last_reader[output] > id) live.insert(output);
    }
    // A view of a parameter cannot cross: the parameter is gathered only for its own segment.
    if (has_weight && live.size() == 1 && !live.contains(graph.outputs.front()) &&
        !parameter_storages.contains(trace.values[*live.begin()].storage)) {
      segments.back().output = *live.begin();
      segments.push_back({.input = *live.begin()});
      has_weight = false;
    }
  }
  if (!has_weight && segments.size() > 1) {  // The loss stays with the head.
    absl::c_copy(segments.back().nodes, std::back_inserter(segments.end()[-2].nodes));
    segments.pop_back();
  }
  segments.back().output = graph.outputs.front();
  ListParameters(graph, is_parameter, partition);
  return partition;
}

}  // namespace meshplan

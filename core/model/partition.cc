#include "core/model/partition.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <string_view>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"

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

// For each value, whether so many layers read it that it is no residual.
std::vector<bool> ReadByManyLayers(const Graph& graph) {
  constexpr int kManyLayers = 3;
  std::vector<std::string_view> last_layers(graph.value_names.size());
  std::vector<int> counts(graph.value_names.size());
  std::vector<bool> is_read(graph.value_names.size());
  for (const Node& node : graph.nodes) {
    const std::string_view layer = LayerIn(node.module_path);
    for (ValueId operand : layer.empty() ? std::vector<ValueId>() : node.Operands()) {
      counts[operand] += std::exchange(last_layers[operand], layer) != layer;
      is_read[operand] = counts[operand] >= kManyLayers;
    }
  }
  return is_read;
}

// Marks what a layer hands to another beside a value that is at least twice as large, such as a
// router's state.
void MarkSmallResults(const Graph& graph, const Trace& trace, const std::vector<bool>& searched,
                      std::vector<bool>& is_marked) {
  std::vector<std::string_view> makers(graph.value_names.size());
  std::map<std::string_view, std::vector<ValueId>> results;  // By layer.
  for (const Node& node : graph.nodes) {
    const std::string_view layer = LayerIn(node.module_path);
    if (layer.empty()) continue;
    for (ValueId operand : node.Operands()) {
      if (searched[operand] && !makers[operand].empty() && makers[operand] != layer)
        results[makers[operand]].push_back(operand);
    }
    for (ValueId output : node.outputs) makers[output] = layer;
  }
  const auto bytes = [&](ValueId value) { return trace.values[value].type.bytes(); };
  for (const auto& [layer, values] : results) {
    const int64_t most = bytes(std::ranges::max(values, {}, bytes));
    for (ValueId value : values) is_marked[value] = is_marked[value] || bytes(value) <= most / 2;
  }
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

std::string_view LayerIn(std::string_view path) {
  for (std::string_view part : absl::StrSplit(path, '.', absl::SkipEmpty())) {
    if (absl::c_all_of(part, absl::ascii_isdigit)) return {path.begin(), part.end()};
  }
  return "";
}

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

std::vector<ValueId> Partition::ParametersFrom(size_t start) const {
  const size_t end = start + 1 < stage_starts.size() ? stage_starts[start + 1] : segments.size();
  std::vector<ValueId> parameters;
  for (size_t index = stage_starts[start]; index < end; ++index)
    absl::c_copy(segments[index].parameters, std::back_inserter(parameters));
  return parameters;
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
  // A view of a parameter cannot cross: the parameter is gathered only for its own segment.
  const auto may_cross = [&](ValueId value) {
    return value != graph.outputs.front() &&
           !parameter_storages.contains(trace.values[value].storage);
  };
  std::vector<bool> is_shared = ReadByManyLayers(graph);
  MarkSmallResults(graph, trace, partition.searched, is_shared);
  absl::flat_hash_set<ValueId> live, shared;  // Of the latter, one may be the chain's own.
  absl::flat_hash_set<ValueId> made;          // By the last segment.
  partition.carried.resize(graph.value_names.size());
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
      if (last_reader[operand] != id) continue;
      live.erase(operand);
      shared.erase(operand);
    }
    for (ValueId output : node.outputs) {
      made.insert(output);
      if (last_reader[output] > id)
        (is_shared[output] && may_cross(output) ? shared : live).insert(output);
    }
    const absl::flat_hash_set<ValueId>& own = live.empty() ? shared : live;
    if (!has_weight || own.size() != 1) continue;
    const ValueId output = *own.begin();
    if (!may_cross(output) || !made.contains(output)) continue;
    if (live.size() + shared.size() == 1) {
      partition.stage_starts.push_back(static_cast<int>(segments.size()));
    } else {
      for (ValueId value : shared) partition.carried[value] = true;
    }
    segments.back().output = output;
    segments.push_back({.input = output});
    made.clear();
    has_weight = false;
  }
  if (!has_weight && segments.size() > 1) {  // The loss stays with the head.
    absl::c_copy(segments.back().nodes, std::back_inserter(segments.end()[-2].nodes));
    segments.pop_back();
    std::erase(partition.stage_starts, static_cast<int>(segments.size()));
  }
  segments.back().output = graph.outputs.front();
  ListParameters(graph, is_parameter, partition);
  return partition;
}

}  // namespace meshplan

#include "core/sharding/normalize.h"

#include <numeric>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "core/graph/key.h"
#include "core/graph/partition.h"
#include "core/graph/status.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

absl::Status CheckLoss(const Graph& graph, const Trace& trace) {
  if (graph.outputs.empty()) return Invalid("graph.outputs is empty, but a plan needs the loss");
  const ValueId loss = graph.outputs.front();
  const std::string name = absl::StrCat("the first output, ", Quoted(graph.value_names[loss]));
  if (trace.values[loss].type.elements() != 1) {
    return Invalid(name, ", must be a scalar loss, but has shape [",
                   absl::StrJoin(trace.values[loss].type.shape, ", "), "]");
  }
  std::vector<bool> trained(graph.value_names.size());
  for (const Input& input : graph.inputs) {
    trained[input.value] = input.kind == InputKind::kParameter && input.requires_grad;
    if (input.value == loss) return Invalid(name, ", must be computed by a node, but is an input");
  }
  for (const Node& node : graph.nodes) {
    const bool reads = absl::c_any_of(node.Operands(), [&](ValueId v) { return trained[v]; });
    for (ValueId output : node.outputs)
      trained[output] = reads && trace.values[output].requires_grad;
  }
  if (trained[loss]) return absl::OkStatus();
  return Invalid(name, ", must be a loss, but has no gradient for any parameter");
}

// Whether the op without its underscore gives the same result, if nothing else sees the write.
bool HasOutOfPlaceForm(const Node& node, const NodeTrace& facts, const Trace& trace) {
  const bool known = facts.is_pointwise || node.op == "aten.dropout_" || node.op == "aten.selu_" ||
                     node.op == "aten.detach_" || node.op == "aten.masked_fill_" ||
                     node.op == "aten.leaky_relu_" || node.op == "aten.hardswish_";
  if (!known || !node.op.ends_with('_') || node.op.ends_with("__")) return false;
  const DType dtype = trace.values[node.outputs.front()].type.dtype;
  return absl::c_all_of(node.Operands(), [&](ValueId operand) {
    const DType other = trace.values[operand].type.dtype;
    return other == dtype || (dtype.is_differentiable() && !other.is_differentiable());
  });
}

// Makes writes out of place where nothing else sees them. Side values may keep the others, since
// the prologue runs them in order. Returns, for each storage, whether it is still written.
absl::StatusOr<std::vector<bool>> RemoveWrites(Graph& graph, const Trace& trace) {
  const std::vector<bool> searched = SearchedValues(graph);
  const auto storage = [&](ValueId value) { return trace.values[value].storage; };
  const auto is_searched = [&](const Node& node) {
    return absl::c_any_of(node.Operands(), [&](ValueId operand) { return searched[operand]; });
  };
  const auto end = static_cast<NodeId>(graph.nodes.size());
  std::vector<NodeId> last_read(graph.value_names.size(), -1);
  for (NodeId id = 0; id < end; ++id) {
    for (ValueId operand : graph.nodes[id].Operands()) last_read[operand] = id;
  }
  last_read[graph.outputs.front()] = end;

  // By storage, about the values so far. What an input holds outlives the step.
  std::vector<NodeId> needed_until(trace.storage_bytes.size(), -1);
  std::vector<bool> read_by_searched(needed_until.size()), written(needed_until.size());
  for (const Input& input : graph.inputs) needed_until[storage(input.value)] = end;
  for (NodeId id = 0; id < end; ++id) {
    Node& node = graph.nodes[id];
    for (StorageId target : trace.nodes[id].written) {
      if (needed_until[target] <= id && HasOutOfPlaceForm(node, trace.nodes[id], trace)) {
        node.op.pop_back();
      } else if (is_searched(node) || read_by_searched[target]) {
        return Invalid(
            "node ", Quoted(node.name), " (", node.op, ") writes in place into a tensor ",
            "that takes part in training, which cannot be planned; write it out of place");
      } else {
        written[target] = true;
      }
    }
    if (is_searched(node)) {
      for (ValueId operand : node.Operands()) read_by_searched[storage(operand)] = true;
    }
    for (ValueId output : node.outputs) {
      needed_until[storage(output)] = std::max(needed_until[storage(output)], last_read[output]);
    }
  }
  return written;
}

// Replaces operands that lend only their dtype or shape, which would have to be gathered.
void StateMetadata(Node& node, const Trace& trace) {
  if (node.outputs.empty()) return;
  const TensorType& result = trace.values[node.outputs.front()].type;
  const auto become = [&](std::string op, std::string overload, Argument argument) {
    node.op = std::move(op);
    node.overload = std::move(overload);
    node.args = {node.args.front(), std::move(argument)};
  };
  if (node.op == "aten.type_as") {
    become("aten.to", "dtype", {result.dtype, "dtype"});
  } else if (node.op == "aten.expand_as") {
    become("aten.expand", "", IntList("size", result.shape));
  } else if (node.op == "aten.view_as") {
    become("aten.view", "", IntList("size", result.shape));
  } else if (node.op == "aten.reshape_as") {
    become("aten.reshape", "", IntList("shape", result.shape));
  } else if (node.op == "aten.new_zeros" || node.op == "aten.new_ones" ||
             node.op == "aten.new_full") {
    node.op = absl::StrReplaceAll(node.op, {{"new_", ""}});
    node.args.erase(node.args.begin());
    node.Find("dtype")->data = result.dtype;
    node.Find("device")->data = Argument::Device();
  }
}

// `cat` ignores a tensor of shape [0] whatever the others' rank. An empty key cache is one.
void DropEmptyParts(Node& node, const Trace& trace) {
  if (node.op != "aten.cat") return;
  const TensorType& result = trace.values[node.outputs.front()].type;
  auto& parts = std::get<Argument::List>(node.args.front().data);
  Argument::List rest = parts;
  const auto type = [&](const Argument& part) {
    return trace.values[std::get<Argument::Value>(part.data).id].type;
  };
  std::erase_if(rest, [&](const Argument& part) { return type(part).shape == Shape{0}; });
  if (absl::c_any_of(rest,
                     [&](const Argument& part) { return type(part).dtype == result.dtype; })) {
    parts = std::move(rest);
  }
}

bool IsMeanOverValidLabels(const Node& node, const Trace& trace) {
  if (node.op != "aten.cross_entropy_loss" && node.op != "aten.nll_loss_nd") return false;
  const Call call{node};
  // A sum over many tokens would overflow float16.
  return call.Int("reduction") == kMeanReduction && !call.Has("weight") &&
         !trace.values[node.Operands()[1]].type.dtype.is_differentiable() &&
         trace.values[node.outputs.front()].type.dtype != DType::kFloat16;
}

// A graph's nodes as they are rewritten, with whether each must run whatever reads it.
struct Rewriter {
  Graph& graph;
  std::vector<Node> nodes;
  std::vector<bool> required;

  void Append(Node node, bool is_required = false) {
    nodes.push_back(std::move(node));
    required.push_back(is_required);
  }

  void AppendSumOverCount(const Node& loss) {
    const auto step = [&](std::string_view suffix, std::string op, std::string overload,
                          std::vector<Argument> args) {
      Node node = loss;
      absl::StrAppend(&node.name, ".", suffix);
      node.op = std::move(op);
      node.overload = std::move(overload);
      node.args = std::move(args);
      node.rule.reset();
      node.outputs = {graph.AddValue(node.name)};
      Append(node);
      return Argument::Value{node.outputs.front()};
    };
    const auto valid =
        step("valid", "aten.ne", "Scalar",
             {{loss.Find("target")->data, "self"}, {loss.Find("ignore_index")->data, "other"}});
    const auto count = step("count", "aten.sum", "", {{valid, "self"}});
    const auto sum = step("sum", loss.op, loss.overload, loss.args);
    nodes.back().Find("reduction")->data = kSumReduction;
    nodes.back().rule = loss.rule;
    step("mean", "aten.div", "Tensor", {{sum, "self"}, {count, "other"}});
    nodes.back().outputs = loss.outputs;
  }
};

// Keeps the required nodes and what they and the loss need, and numbers the values anew.
Graph Pruned(const Graph& graph, std::vector<Node> nodes, std::vector<bool> required) {
  std::vector<bool> needed(graph.value_names.size());
  needed[graph.outputs.front()] = true;
  for (NodeId id = static_cast<NodeId>(nodes.size()) - 1; id >= 0; --id) {
    required[id] =
        required[id] || absl::c_any_of(nodes[id].outputs, [&](ValueId v) { return needed[v]; });
    if (!required[id]) continue;
    for (ValueId operand : nodes[id].Operands()) needed[operand] = true;
  }
  Graph pruned{.inputs = graph.inputs, .fixed_arguments = graph.fixed_arguments};
  std::vector<ValueId> renumbered(needed.size());
  const auto define = [&](ValueId& value) {
    value = renumbered[value] = pruned.AddValue(graph.value_names[value]);
  };
  for (Input& input : pruned.inputs) {
    define(input.value);
    input.requires_grad &= input.kind == InputKind::kParameter;
  }
  for (NodeId id = 0; id < nodes.size(); ++id) {
    if (!required[id]) continue;
    Node& node = pruned.nodes.emplace_back(std::move(nodes[id]));
    node.MapOperands([&](ValueId operand) { return renumbered[operand]; });
    absl::c_for_each(node.outputs, define);
  }
  pruned.outputs = {renumbered[graph.outputs.front()]};
  return pruned;
}

}  // namespace

absl::StatusOr<Graph> Normalize(Graph graph, const Trace& trace) {
  RETURN_IF_ERROR(CheckLoss(graph, trace));
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    graph.nodes[id].args = trace.nodes[id].args;
    if (graph.nodes[id].rule) continue;  // It counts on the operands as they are.
    StateMetadata(graph.nodes[id], trace);
    DropEmptyParts(graph.nodes[id], trace);
  }
  ASSIGN_OR_RETURN(const std::vector<bool> written, RemoveWrites(graph, trace));
  const auto is_written = [&](ValueId value) { return written[trace.values[value].storage]; };

  const std::vector<bool> searched = SearchedValues(graph);
  std::vector<ValueId> same_as(searched.size());
  std::iota(same_as.begin(), same_as.end(), 0);
  absl::flat_hash_map<std::string, std::vector<ValueId>> side_values;
  Rewriter rewriter{graph};
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    Node& node = graph.nodes[id];
    node.MapOperands([&](ValueId operand) { return same_as[operand]; });
    const bool has_effect = absl::c_any_of(trace.nodes[id].written,
                                           [&](StorageId storage) { return written[storage]; });
    const bool is_pure = !trace.nodes[id].is_random && absl::c_none_of(node.outputs, is_written) &&
                         absl::c_none_of(node.Operands(), is_written);
    if (is_pure && !node.outputs.empty() && !searched[node.outputs.front()]) {
      const auto first =
          side_values.try_emplace(Key().Add(node, std::identity()).bytes(), node.outputs).first;
      for (size_t i = 0; i < node.outputs.size(); ++i) same_as[node.outputs[i]] = first->second[i];
    }
    if (IsMeanOverValidLabels(node, trace)) {
      rewriter.AppendSumOverCount(node);
    } else {
      rewriter.Append(std::move(node), has_effect);
    }
  }
  return Pruned(graph, std::move(rewriter.nodes), std::move(rewriter.required));
}

}  // namespace meshplan

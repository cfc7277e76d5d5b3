#include "core/model/normalize.h"

#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "core/base/status.h"
#include "core/graph/key.h"
#include "core/model/fusion/bags.h"
#include "core/model/fusion/concatenation.h"
#include "core/model/fusion/experts.h"
#include "core/model/fusion/loss.h"
#include "core/model/fusion/norm.h"
#include "core/model/fusion/sorted_experts.h"
#include "core/model/partition.h"
#include "core/model/writes.h"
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

// Replaces operands that lend only their dtype or shape, which would have to be gathered.
void StateMetadata(Node& node, const Trace& trace) {
  if (node.outputs.empty()) return;
  const TensorType& result = trace.values[node.outputs.front()].type;
  const auto become = [&](std::string op, std::string overload, Argument argument) {
    node.op = std::move(op);
    node.overload = std::move(overload);
    node.args = {node.args.front(), std::move(argument)};
  };
  if (node.op == "aten.type_as" || (node.op == "aten.to" && node.overload == "other")) {
    become("aten.to", "dtype", {result.dtype, "dtype"});
  } else if (node.op == "aten.expand_as") {
    become("aten.expand", "", Arg("size", result.dimensions()));
  } else if (node.op == "aten.view_as") {
    become("aten.view", "", Arg("size", result.dimensions()));
  } else if (node.op == "aten.reshape_as") {
    become("aten.reshape", "", Arg("shape", result.dimensions()));
  } else if (node.op == "aten.new_zeros" || node.op == "aten.new_ones" ||
             node.op == "aten.new_full" || node.op == "aten.new_empty") {
    if (node.op == "aten.new_empty") node.op = "aten.new_zeros";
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
  std::erase_if(rest, [&](const Argument& part) { return type(part).dimensions() == Sizes{0}; });
  if (absl::c_any_of(rest,
                     [&](const Argument& part) { return type(part).dtype == result.dtype; })) {
    parts = std::move(rest);
  }
}

bool IsMeanOverValidLabels(const Node& node, const Trace& trace) {
  if (node.op != "aten.cross_entropy_loss" && node.op != "aten.nll_loss_nd") return false;
  const Call call{node};
  // A sum over many tokens would overflow float16.
  return call.Int("reduction") == kMeanReduction &&
         !trace.values[node.Operands()[1]].type.dtype.is_differentiable() &&
         trace.values[node.outputs.front()].type.dtype != DType::kFloat16;
}

void AppendSumOverCount(const Node& loss, absl::FunctionRef<void(const Node&)> append,
                        Graph& graph) {
  const Call call{loss};
  Emitter emitter(graph, loss);
  const Value target = call.Tensor("target");
  Value shares = emitter.Op("ne.Scalar", {target, call.Int("ignore_index")});
  if (call.Has("weight")) {
    const Value classes = emitter.Op("mul.Tensor", {target, shares});
    shares =
        emitter.Op("mul.Tensor", {emitter.Op("take", {call.Tensor("weight"), classes}), shares});
  }
  const Value count = emitter.Op("sum", {shares});
  const Value sum = {graph.AddValue(absl::StrCat(loss.name, ".terms"))};
  Node terms = loss;
  terms.Find("reduction")->data = kSumReduction;
  terms.name = graph.value_names[sum.id];
  terms.outputs = {sum.id};
  append(terms);
  emitter.Op("div.Tensor", {sum, count});
  emitter.StandFor(loss);
}

// Whether a node applies weights, and nothing else, to the value that `leader` applies some to.
bool IsSibling(const Node& node, const Node& leader, const std::vector<bool>& is_weight) {
  const std::vector<ValueId> operands = node.Operands();
  return operands.size() > 1 && operands.front() == leader.Operands().front() &&
         std::all_of(operands.begin() + 1, operands.end(), [&](ValueId v) { return is_weight[v]; });
}

// Makes each named output among `values` a copy without a gradient, which holds no larger tensor.
void CopyOutputs(const std::vector<ValueId>& values, const Node& origin, Graph& graph) {
  for (ValueId& output : absl::MakeSpan(graph.outputs).subspan(1)) {
    if (!absl::c_linear_search(values, output)) continue;
    Emitter emitter(graph, origin);
    output = emitter.Op("clone", {emitter.Op("detach", {Value{output}})}).id;
  }
}

// With a mask whose keys are not side by side, as T5's bias is, attention would hold all scores.
// All layers share one copy that has them so.
Node WithDenseMask(Node node, const Trace& trace, Derived& copies, Graph& graph) {
  Argument* given = IsAttention(node) && !node.rule ? node.Find("attn_mask") : nullptr;
  auto* mask = given != nullptr ? std::get_if<Value>(&given->data) : nullptr;
  if (mask == nullptr) return node;
  const Shape& strides = trace.values[mask->id].type.strides;
  if (strides.empty() || strides.back() <= 1) return node;
  Emitter e(graph, node, &copies);
  const auto copy = [&] {
    const Value dense = e.Op("contiguous", {*mask});
    e.last().no_grad = false;  // A later reader may need the gradient.
    return std::vector{dense};
  };
  *mask = e.Once("dense", *mask, copy).front();
  return node;
}

}  // namespace

Graph Pruned(Graph graph, std::vector<bool> required) {
  std::vector<Node>& nodes = graph.nodes;
  std::vector<bool> needed(graph.value_names.size());
  for (ValueId output : graph.outputs) needed[output] = true;
  required.resize(nodes.size());
  for (NodeId id = static_cast<NodeId>(nodes.size()) - 1; id >= 0; --id) {
    required[id] = required[id] || HasEffect(nodes[id]) ||
                   absl::c_any_of(nodes[id].outputs, [&](ValueId v) { return needed[v]; });
    if (!required[id]) continue;
    for (ValueId operand : nodes[id].Operands()) needed[operand] = true;
  }
  Graph pruned{.inputs = graph.inputs,
               .fixed_arguments = graph.fixed_arguments,
               .output_names = graph.output_names};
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
  for (ValueId output : graph.outputs) pruned.outputs.push_back(renumbered[output]);
  return pruned;
}

absl::StatusOr<Graph> Normalize(Graph graph, const Trace& trace, const Fusions& fusions) {
  RETURN_IF_ERROR(CheckLoss(graph, trace));
  graph.outputs.resize(1 + graph.output_names.size());
  for (NodeId id = 0; id < graph.nodes.size(); ++id) {
    graph.nodes[id].args = trace.nodes[id].args;
    if (graph.nodes[id].rule) continue;  // It counts on the operands as they are.
    StateMetadata(graph.nodes[id], trace);
    DropEmptyParts(graph.nodes[id], trace);
  }
  RETURN_IF_ERROR(CheckWrites(graph, trace));
  const std::vector<bool> pure = PureNodes(graph, trace);
  const std::vector<bool> searched = SearchedValues(graph);
  std::vector<bool> is_weight(searched.size());
  for (const Input& input : graph.inputs) is_weight[input.value] = searched[input.value];
  std::vector<ValueId> same_as(searched.size());
  std::iota(same_as.begin(), same_as.end(), 0);
  absl::flat_hash_map<std::string, std::vector<ValueId>> side_values;
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  const Dataflow flow(nodes, graph.outputs, searched, trace);
  const auto append_loss = [&](const Node& node) {  // It may be a new node, which `flow` lacks.
    if (!fusions.losses || !AppendFusedLoss(node, flow, graph)) graph.nodes.push_back(node);
  };
  Derived dense;
  const auto append = [&](const Node& node) {
    const bool is_fused =
        AppendFusedExperts(node, flow, graph) || AppendSortedExperts(node, flow, graph) ||
        AppendConcatenation(node, flow, graph) || AppendEqualBags(node, flow, graph) ||
        (fusions.norms && AppendFusedNorm(node, flow, graph));
    if (!is_fused) append_loss(fusions.attention ? WithDenseMask(node, trace, dense, graph) : node);
  };
  std::vector<bool> required;    // By new node: it must run whatever reads it.
  std::optional<size_t> leader;  // Among the new nodes, the last with a costly kernel.
  for (NodeId id = 0; id < nodes.size(); ++id) {
    Node& node = nodes[id];
    node.MapOperands([&](ValueId operand) { return same_as[operand]; });
    if (pure[id] && !node.outputs.empty() && !searched[node.outputs.front()]) {
      const auto first =
          side_values.try_emplace(Key().Add(node, std::identity()).bytes(), node.outputs).first;
      for (size_t i = 0; i < node.outputs.size(); ++i) same_as[node.outputs[i]] = first->second[i];
    }
    const bool is_costly =
        pure[id] && trace.nodes[id].forward.is_costly() && !node.Operands().empty();
    if (is_costly && leader && IsSibling(node, graph.nodes[*leader], is_weight)) {
      graph.nodes.insert(graph.nodes.begin() + ++*leader, node);
      required.insert(required.begin() + *leader, false);
    } else if (IsMeanOverValidLabels(node, trace)) {
      AppendSumOverCount(node, append_loss, graph);
    } else {
      if (is_costly) leader = graph.nodes.size();
      append(node);
    }
    required.resize(graph.nodes.size(), !trace.nodes[id].written.empty());
    CopyOutputs(node.outputs, node, graph);
    required.resize(graph.nodes.size());
  }
  for (const Input& input : graph.inputs) {
    CopyOutputs({input.value}, {.name = graph.value_names[input.value]}, graph);
  }
  return Pruned(std::move(graph), std::move(required));
}

}  // namespace meshplan

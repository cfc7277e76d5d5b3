#include "core/graph/validate.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"

namespace meshplan {
namespace {

// For all inputs together. It leaves room in 64 bits for their gradients and optimizer state.
constexpr double kMaxBytes = 0x1p60;

absl::Status CheckType(const TensorType& type, const GraphLimits& limits) {
  RETURN_IF_ERROR(CheckLimit("the rank", type.rank(), limits.rank));
  if (!type.strides.empty() && type.strides.size() != type.shape.size()) {
    return Invalid("type.strides has ", type.strides.size(), " entries, but type.shape has ",
                   type.rank());
  }
  if (!type.sizes.empty() && !std::ranges::equal(type.sizes, type.shape, {}, &Size::bound)) {
    return Invalid("type.shape is not what type.sizes are for the largest batch");
  }
  double elements = 1, span = 1;
  for (int dim = 0; dim < type.rank(); ++dim) {
    const int64_t size = type.shape[dim], stride = type.strides.empty() ? 0 : type.strides[dim];
    if (size < 0) return Invalid("type.shape[", dim, "] is a negative size, ", size);
    if (stride < 0) return Invalid("type.strides[", dim, "] is negative, ", stride);
    // An empty tensor still has strides, which are products of its other sizes.
    elements *= static_cast<double>(std::max<int64_t>(size, 1));
    span += static_cast<double>(stride) * static_cast<double>(std::max<int64_t>(size - 1, 1));
  }
  if (elements * type.dtype.bytes() > kMaxBytes) {
    return Invalid("type.shape [", absl::StrJoin(type.shape, ", "), "] overflows 2^60 bytes");
  }
  if (span * type.dtype.bytes() > kMaxBytes) {
    return Invalid("type.strides [", absl::StrJoin(type.strides, ", "), "] overflow 2^60 bytes");
  }
  return absl::OkStatus();
}

absl::Status CheckIndices(std::string_view field, const std::vector<int>& indices, size_t count) {
  RETURN_IF_ERROR(CheckLimit(absl::StrCat("the size of ", field), indices.size(), count));
  for (int index : indices) {
    if (index >= 0 && index < count) continue;
    return Invalid(field, " has ", index, ", but must count from 0 to ", count - 1);
  }
  return absl::OkStatus();
}

class Validator {
 public:
  Validator(const Graph& graph, const GraphLimits& limits)
      : graph_(graph), limits_(limits), defined_(graph.value_names.size()) {}

  absl::Status Run() {
    RETURN_IF_ERROR(CheckLimit("the size of graph.inputs", graph_.inputs.size(), limits_.inputs));
    RETURN_IF_ERROR(CheckLimit("the size of graph.nodes", graph_.nodes.size(), limits_.nodes));
    for (int i = 0; i < graph_.inputs.size(); ++i) {
      const Input& input = graph_.inputs[i];
      const std::string& name = graph_.value_names[input.value];
      if (name.empty()) return Invalid("graph.inputs[", i, "] has no name");
      RETURN_IF_ERROR(CheckInput(input), "input ", Quoted(name), ": ");
    }
    for (NodeId id = 0; id < graph_.nodes.size(); ++id) {
      const std::string& name = graph_.nodes[id].name;
      if (name.empty()) return Invalid("graph.nodes[", id, "] has no name");
      RETURN_IF_ERROR(CheckNode(id), "node ", Quoted(name), ": ");
    }
    return CheckResults();
  }

 private:
  absl::Status CheckLength(std::string_view field, std::string_view text) const {
    if (text.size() <= limits_.name_length) return absl::OkStatus();
    return CheckLimit(absl::StrCat("the length of ", field), text.size(), limits_.name_length);
  }

  absl::Status ClaimName(std::string_view field, std::string_view name) {
    if (name.empty()) return Invalid(field, " is empty");
    RETURN_IF_ERROR(CheckLength(field, name));
    if (value_names_.insert(name).second) return absl::OkStatus();
    return Invalid("duplicate name: ", Quoted(name), " is already defined");
  }

  absl::Status Define(std::string_view field, ValueId value) {
    defined_[value] = true;
    return ClaimName(field, graph_.value_names[value]);
  }

  absl::Status CheckInput(const Input& input) {
    RETURN_IF_ERROR(Define("its name", input.value));
    RETURN_IF_ERROR(CheckLimit("the size of aliases", input.aliases.size(), limits_.list_length));
    for (const std::string& alias : input.aliases) RETURN_IF_ERROR(ClaimName("an alias", alias));
    RETURN_IF_ERROR(CheckLength("argument", input.argument));
    RETURN_IF_ERROR(CheckType(input.type, limits_));
    input_bytes_ += static_cast<double>(input.type.bytes());
    if (input_bytes_ > kMaxBytes) return Invalid("with it, the inputs overflow 2^60 bytes");
    if (input.requires_grad && !input.type.dtype.is_differentiable()) {
      return Invalid("requires_grad is set, but ", input.type.dtype.name(), " has no gradient");
    }
    const bool is_models = input.kind == InputKind::kParameter || input.kind == InputKind::kBuffer;
    if (is_models && !input.type.sizes.empty()) return Invalid("only a batch's tensors have sizes");
    if (input.data.empty()) return absl::OkStatus();
    if (input.kind != InputKind::kConstant) return Invalid("only a constant may have data");
    if (input.data.size() == input.type.bytes()) return absl::OkStatus();
    return Invalid("data has ", input.data.size(), " bytes, but its type has ", input.type.bytes());
  }

  absl::Status CheckNode(NodeId id) {
    const Node& node = graph_.nodes[id];
    RETURN_IF_ERROR(CheckLength("its name", node.name));
    if (!node_names_.insert(node.name).second) {
      return Invalid("duplicate name: an earlier node has it");
    }
    if (node.op.empty()) return Invalid("op is empty");
    RETURN_IF_ERROR(CheckLength("op", node.op));
    RETURN_IF_ERROR(CheckLength("overload", node.overload));
    RETURN_IF_ERROR(CheckLength("module_path", node.module_path));
    RETURN_IF_ERROR(CheckArguments(node.args, 0));
    for (ValueId value : node.Operands()) {
      if (!defined_[value]) return ExplainUndefined(id, value);
    }
    RETURN_IF_ERROR(CheckLimit("the size of outputs", node.outputs.size(), limits_.list_length));
    for (ValueId value : node.outputs) RETURN_IF_ERROR(Define("an output's name", value));
    if (!node.shapes.empty() && node.shapes.size() != node.outputs.size()) {
      return Invalid("it has ", node.shapes.size(), " shapes for ", node.outputs.size(),
                     " outputs");
    }
    if (node.rule) RETURN_IF_ERROR(CheckRule(node), "in its rule, ");
    return node.backward || node.op == kWithBackwardOp ? CheckBackward(node) : absl::OkStatus();
  }

  // The backward graph itself has been checked when it was built.
  static absl::Status CheckBackward(const Node& node) {
    if (!node.backward || node.op != kWithBackwardOp || node.rule) {
      return Invalid("backward must be set exactly for ", kWithBackwardOp, ", which takes no rule");
    }
    std::vector<size_t> sizes;
    for (const Argument& arg : node.args) {
      const auto* list = std::get_if<Argument::List>(&arg.data);
      if (list != nullptr && arg.name.empty()) sizes.push_back(list->size());
    }
    const Graph& backward = *node.backward;
    if (node.args.size() != 3 || sizes.size() != 3 || sizes[0] != node.outputs.size() ||
        sizes[0] + sizes[2] != backward.inputs.size() || sizes[1] != backward.outputs.size()) {
      return Invalid("its arguments must be three lists, by position: a value for each output, a ",
                     "source for each output of backward, and the inputs of backward that follow ",
                     "the values' gradients");
    }
    return absl::OkStatus();
  }

  absl::Status CheckRule(const Node& node) const {
    const OpRule& rule = *node.rule;
    RETURN_IF_ERROR(CheckLength("sharding", rule.sharding));
    if (!node.is_custom()) {
      const bool says_more = !rule.saved_operands.empty() || !rule.saved_outputs.empty() ||
                             rule.saved_bytes != 0 || rule.fwd_flop != 0 || rule.bwd_flop != 0;
      return says_more ? Invalid("outputs is empty, so only sharding may be set")
                       : absl::OkStatus();
    }
    if (rule.outputs.size() != node.outputs.size()) {
      return Invalid("outputs has ", rule.outputs.size(), " types, but the node names ",
                     node.outputs.size(), " outputs");
    }
    for (const TensorType& type : rule.outputs) RETURN_IF_ERROR(CheckType(type, limits_));
    RETURN_IF_ERROR(CheckIndices("saved_operands", rule.saved_operands, node.Operands().size()));
    RETURN_IF_ERROR(CheckIndices("saved_outputs", rule.saved_outputs, node.outputs.size()));
    for (const auto& [field, value] :
         {std::pair{"saved_bytes", rule.saved_bytes}, std::pair{"fwd_flop", rule.fwd_flop},
          std::pair{"bwd_flop", rule.bwd_flop}}) {
      if (value < 0) return Invalid(field, " is negative, ", value);
    }
    return absl::OkStatus();
  }

  absl::Status CheckArguments(const Argument::List& args, int depth) const {
    RETURN_IF_ERROR(CheckLimit("the nesting of lists", depth, limits_.list_depth));
    RETURN_IF_ERROR(CheckLimit("the length of a list", args.size(), limits_.list_length));
    absl::flat_hash_set<std::string_view> names;
    for (const Argument& arg : args) {
      RETURN_IF_ERROR(CheckLength("an argument's name", arg.name));
      if (arg.name.empty()) {
        if (!names.empty()) return Invalid("a positional argument follows a named one");
      } else if (depth > 0) {
        return Invalid("an item of a list has a name, ", Quoted(arg.name));
      } else if (!names.insert(arg.name).second) {
        return Invalid("argument ", Quoted(arg.name), " is given twice");
      }
      if (const auto* text = std::get_if<std::string>(&arg.data)) {
        RETURN_IF_ERROR(CheckLength("a text argument", *text));
      }
      if (const auto* list = std::get_if<Argument::List>(&arg.data)) {
        RETURN_IF_ERROR(CheckArguments(*list, depth + 1));
      }
    }
    return absl::OkStatus();
  }

  // Tells a dangling input, a cycle and a wrong order apart: each has another remedy.
  absl::Status ExplainUndefined(NodeId reader, ValueId value) const {
    constexpr NodeId kNone = -1;
    std::vector<NodeId> producer(graph_.value_names.size(), kNone);
    for (NodeId id = reader; id < graph_.nodes.size(); ++id) {
      for (ValueId output : graph_.nodes[id].outputs) {
        if (!defined_[output] && producer[output] == kNone) producer[output] = id;
      }
    }
    const std::string reads = absl::StrCat("it reads ", Quoted(graph_.value_names[value]));
    if (producer[value] == kNone) return Invalid(reads, ", which no input or node defines");

    const std::string source =
        absl::StrCat(" from node ", Quoted(graph_.nodes[producer[value]].name));
    std::vector<bool> seen(graph_.nodes.size());
    for (std::vector<NodeId> pending = {producer[value]}; !pending.empty();) {
      const NodeId id = pending.back();
      pending.pop_back();
      if (id == reader) return Invalid(reads, source, ", which depends on it: that is a cycle");
      if (id == kNone || seen[id]) continue;
      seen[id] = true;
      for (ValueId operand : graph_.nodes[id].Operands()) pending.push_back(producer[operand]);
    }
    return Invalid(reads, source, ", which comes later; list the nodes in the order that they run");
  }

  absl::Status CheckResults() const {
    if (graph_.outputs.empty()) return Invalid("graph.outputs is empty; the first is the loss");
    RETURN_IF_ERROR(
        CheckLimit("the size of graph.outputs", graph_.outputs.size(), limits_.list_length));
    for (ValueId value : graph_.outputs) {
      if (defined_[value]) continue;
      return Invalid("graph.outputs names ", Quoted(graph_.value_names[value]),
                     ", which no input or node defines");
    }
    if (!graph_.output_names.empty() && graph_.output_names.size() + 1 != graph_.outputs.size()) {
      return Invalid("graph.output_names has ", graph_.output_names.size(), " names for ",
                     graph_.outputs.size() - 1, " outputs after the loss");
    }
    for (const OutputName& output : graph_.output_names) {
      RETURN_IF_ERROR(CheckLength("a name in graph.output_names", output.name));
    }
    RETURN_IF_ERROR(CheckLength("graph.loss_key", graph_.loss_key));
    return CheckLimit("the size of graph.fixed_arguments", graph_.fixed_arguments.size(),
                      limits_.list_length);
  }

  const Graph& graph_;
  const GraphLimits& limits_;
  std::vector<bool> defined_;  // By ValueId.
  absl::flat_hash_set<std::string_view> value_names_, node_names_;
  double input_bytes_ = 0;
};

}  // namespace

absl::Status CheckLimit(std::string_view field, int64_t value, int64_t limit) {
  if (value <= limit) return absl::OkStatus();
  return Invalid(field, " is ", value, ", but the limit is ", limit);
}

absl::Status ValidateGraph(const Graph& graph, const GraphLimits& limits) {
  return Validator(graph, limits).Run();
}

}  // namespace meshplan

#include "core/model/sized_trace.h"

#include <algorithm>
#include <vector>

#include "absl/algorithm/container.h"
#include "core/base/status.h"
#include "core/model/partition.h"

namespace meshplan {
namespace {

absl::Status AddSizes(const Node& node, Trace& trace) {
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    TensorType& type = trace.values[node.outputs[i]].type;
    if (node.shapes.empty()) {
      for (ValueId operand : node.Operands()) {
        const TensorType& like = trace.values[operand].type;
        if (type.sizes.empty() && like.shape == type.shape) type.sizes = like.sizes;
      }
    } else if (!std::ranges::equal(node.shapes[i], type.shape, {}, &Size::bound)) {
      return Invalid(Mention(node), ": its shapes are not those of its outputs");
    } else if (std::ranges::any_of(node.shapes[i], &Size::varies)) {
      type.sizes = node.shapes[i];
    }
  }
  return absl::OkStatus();
}

bool HasAny(const Argument::List& args, const std::vector<bool>& symbols) {
  return absl::c_any_of(args, [&](const Argument& arg) {
    const auto* list = std::get_if<Argument::List>(&arg.data);
    return list != nullptr ? HasAny(*list, symbols)
                           : absl::c_any_of(arg.size.digits(), [&](const Digit& digit) {
                               return digit.varies() && symbols[digit.symbol];
                             });
  });
}

}  // namespace

absl::StatusOr<Trace> SizedTrace(const Graph& graph, Runner& runner) {
  ASSIGN_OR_RETURN(Trace trace, runner.TraceGraph(graph));
  bool varies = false;
  for (const Input& input : graph.inputs) {
    trace.values[input.value].type.sizes = input.type.sizes;
    varies |= !input.type.sizes.empty();
  }
  for (const Node& node : graph.nodes) {
    varies |= !node.shapes.empty();
    if (varies) RETURN_IF_ERROR(AddSizes(node, trace));
  }
  return trace;
}

absl::Status CheckCounts(const Graph& graph, const Symbols& symbols) {
  const std::vector<bool> searched = SearchedValues(graph);
  std::vector<bool> is_late(symbols.size());
  for (const Node& node : graph.nodes) {
    const bool is_searched = absl::c_any_of(node.outputs, [&](ValueId x) { return searched[x]; });
    if (!is_searched && HasAny(node.args, is_late)) {
      return Invalid(Mention(node),
                     " needs a count that depends on the parameters. Make its tensor ",
                     "like one of that size, as torch.zeros_like does");
    }
    if (node.op != kCountOp) continue;
    const Digits digits = node.Find("count")->size.digits();
    if (digits.size() != 1 || symbols[digits.front().symbol].op != Symbol::kCount) {
      return Invalid(Mention(node), ": its argument \"count\" must be a size that counts");
    }
    is_late[digits.front().symbol] = is_searched;
    for (SymbolId id = digits.front().symbol + 1; id < symbols.size(); ++id) {
      for (SymbolId operand : symbols[id].operands) is_late[id] = is_late[id] || is_late[operand];
    }
  }
  return absl::OkStatus();
}

}  // namespace meshplan

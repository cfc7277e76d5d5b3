#include "core/meta_info/elementwise.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "absl/strings/strip.h"
#include "core/base/checked.h"

namespace meshplan {
namespace {

struct Row {
  std::string_view op;  // It stands for the in-place form too.
  int temp_scale = 0;   // Backward's temporary, in multiples of the input.
  int mask_bytes = 0;   // Kept from forward to backward, for each element.
};

// A pointwise operator needs a row only if its numbers are not 0.
constexpr Row kRegistry[] = {
    {"aten.softmax", 1},           {"aten._softmax", 1},     {"aten._safe_softmax", 1},
    {"aten.log_softmax", 1},       {"aten._log_softmax", 1}, {"aten.dropout", 0, 1},
    {"aten.native_dropout", 0, 1}, {"aten.prelu"},
};

std::optional<Row> RowFor(std::string_view op, bool is_pointwise) {
  for (const Row& row : kRegistry) {
    if (row.op == op || row.op == absl::StripSuffix(op, "_")) return row;
  }
  return is_pointwise ? std::optional(Row{op}) : std::nullopt;
}

struct Costs {
  MemoryCost fwd, bwd;
};

Costs ClosedForm(const Row& row, const TensorType& input, bool in_place) {
  const int64_t size = input.bytes(), buffer = input.elements() * row.mask_bytes;
  return {{.activation = CheckedProduct(size, in_place ? 1 : 2), .buffer = buffer},
          {.activation = size - buffer,
           .temp = CheckedSum(CheckedProduct(size, row.temp_scale), buffer)}};
}

// As in the closed form, backward frees the buffer, which so moves from its activation to its temp.
Costs Measured(const Measurement& measured, const TensorType& input) {
  const int64_t buffer = measured.internal_bytes;
  return {{.activation = CheckedSum(input.bytes(), measured.forward.made_bytes, -buffer),
           .temp = measured.forward.workspace_bytes,
           .buffer = buffer},
          {.activation = measured.backward.made_bytes - buffer,
           .temp = CheckedSum(measured.backward.workspace_bytes, buffer)}};
}

}  // namespace

std::optional<ElementwiseCost> ElementwiseCostOf(const Graph& graph, const Trace& trace,
                                                 NodeId id) {
  const Node& node = graph.nodes[id];
  const std::optional<Row> row = RowFor(node.op, trace.nodes[id].is_pointwise);
  if (!row) return std::nullopt;
  const std::vector<ValueId> operands = node.Operands();
  if (operands.empty() || node.outputs.empty()) return std::nullopt;

  // Of several operands, the largest is the input: the others are broadcast to it.
  const auto bytes_of = [&](ValueId value) { return trace.values[value].type.bytes(); };
  const TensorType& input = trace.values[std::ranges::max(operands, {}, bytes_of)].type;
  const TensorType& output = trace.values[node.outputs[0]].type;
  const NodeTrace& facts = trace.nodes[id];
  const auto [fwd, bwd] = facts.measurement != nullptr
                              ? Measured(*facts.measurement, input)
                              : ClosedForm(*row, input, /*in_place=*/!facts.written.empty());
  return ElementwiseCost{.fwd = fwd,
                         .bwd = bwd,
                         .total = {.activation = CheckedSum(fwd.activation, bwd.activation),
                                   .temp = CheckedSum(fwd.temp, bwd.temp),
                                   .buffer = fwd.buffer},
                         .fwd_flop = input.elements(),
                         .bwd_flop = output.elements(),
                         .fwd_buffer = {output},
                         .fwd_out = {output}};
}

}  // namespace meshplan

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <utility>

#include "absl/functional/overload.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/graph/builder.h"
#include "server/convert/convert.h"

namespace meshplan {
namespace {

v1::TensorType SizedType(const TensorType& type, Symbols& symbols) {
  v1::TensorType proto = ToProto(type);
  for (const Size& size : type.sizes) proto.add_sizes(Intern(size, symbols));
  return proto;
}

void WriteArgument(const Argument& arg, const Graph& graph, Symbols& symbols, v1::Argument& proto) {
  if (!arg.name.empty()) proto.set_name(arg.name);
  if (arg.size.varies()) {
    const SymbolId id = Intern(arg.size, symbols);
    std::holds_alternative<double>(arg.data) ? proto.set_real_size(id) : proto.set_size(id);
    return;
  }
  std::visit(absl::Overload{
                 [](Argument::None) {},
                 [&](Argument::Value value) { proto.set_value(graph.value_names[value.id]); },
                 [&](int64_t integer) { proto.set_integer(integer); },
                 [&](double real) { proto.set_real(real); },
                 [&](bool boolean) { proto.set_boolean(boolean); },
                 [&](const std::string& text) { proto.set_text(text); },
                 [&](DType dtype) { proto.set_dtype(dtype.name()); },
                 [&](Argument::Device) { proto.set_device(""); },
                 [&](Argument::StridedLayout) { proto.set_layout("strided"); },
                 [&](Argument::MemoryFormat format) {
                   proto.set_memory_format(kMemoryFormats[static_cast<int>(format)]);
                 },
                 [&](const Argument::List& items) {
                   v1::ArgumentList& list = *proto.mutable_list();
                   for (const Argument& item : items)
                     WriteArgument(item, graph, symbols, *list.add_items());
                 },
                 [&](const Argument::Coordinate& coordinate) {
                   Assign(coordinate.axes, proto.mutable_coordinate()->mutable_axes());
                 },
             },
             arg.data);
}

v1::Collective WriteCollective(const Collective& collective, Symbols& symbols) {
  using enum CollectiveKind;
  const auto reads_split = [](CollectiveKind kind) {
    return kind == kPad || kind == kAllGather || kind == kAllToAll || kind == kOmit;
  };
  const auto writes_split = [](CollectiveKind kind) {
    return kind == kSlice || kind == kReduceScatter || kind == kAllToAll;
  };
  v1::Collective proto;
  proto.mutable_axes()->Assign(collective.axes.begin(), collective.axes.end());
  proto.set_overlaps(collective.overlaps);
  proto.set_size(collective.size);
  proto.set_forward(EnumToProto<v1::CollectiveKind>(collective.forward));
  proto.set_backward(EnumToProto<v1::CollectiveKind>(collective.backward));
  if (reads_split(collective.forward) || writes_split(collective.backward)) {
    *proto.mutable_source() = ToProto(collective.source);
  }
  if (writes_split(collective.forward) || reads_split(collective.backward)) {
    *proto.mutable_target() = ToProto(collective.target);
  }
  for (const auto& [dim, input, output] : collective.uneven) {
    v1::UnevenDimension& uneven = *proto.add_uneven();
    uneven.set_dim(dim);
    uneven.set_input_size(Intern(input, symbols));
    uneven.set_output_size(Intern(output, symbols));
  }
  return proto;
}

void WriteRule(const OpRule& rule, Symbols& symbols, v1::OpRule& proto) {
  for (const TensorType& type : rule.outputs) *proto.add_outputs() = SizedType(type, symbols);
  Assign(rule.saved_operands, proto.mutable_saved_operands());
  Assign(rule.saved_outputs, proto.mutable_saved_outputs());
  proto.set_saved_bytes(rule.saved_bytes);
  proto.set_fwd_flop(rule.fwd_flop);
  proto.set_bwd_flop(rule.bwd_flop);
  proto.set_is_matmul(rule.is_matmul);
  proto.set_sharding(rule.sharding);
}

void WriteNode(const Node& node, const Graph& graph, Symbols& symbols, v1::Node& proto) {
  proto.set_name(node.name);
  proto.set_op(node.op);
  proto.set_overload(node.overload);
  for (const Argument& arg : node.args) WriteArgument(arg, graph, symbols, *proto.add_args());
  for (ValueId value : node.outputs) proto.add_outputs(graph.value_names[value]);
  proto.set_module_path(node.module_path);
  proto.set_no_grad(node.no_grad);
  if (node.autocast) proto.set_autocast(node.autocast->name());
  if (node.rule) WriteRule(*node.rule, symbols, *proto.mutable_rule());
  if (node.backward) *proto.mutable_backward() = ToProto(*node.backward, symbols);
  if (node.body) *proto.mutable_body() = ToProto(*node.body, symbols);
  for (const Sizes& shape : node.shapes) {
    v1::Sizes& sizes = *proto.add_shapes();
    for (const Size& size : shape) sizes.add_sizes(Intern(size, symbols));
  }
  proto.set_keeps_dtype(node.keeps_dtype);
  proto.set_balances_router(node.balances_router);
  if (node.collective) *proto.mutable_collective() = WriteCollective(*node.collective, symbols);
  if (node.seed_axes) Assign(*node.seed_axes, proto.mutable_seeding()->mutable_axes());
}

// The oldest format that can hold it, so that a stored graph keeps its fingerprint.
int FormatOf(const Graph& graph) {
  const auto is_masked = [](const Node& node) { return node.op == kMaskedAttentionOp; };
  if (!graph.symbols.empty() || std::ranges::any_of(graph.nodes, is_masked)) return 3;
  const auto is_newer = [](const Node& node) {
    return node.backward || node.keeps_dtype || node.balances_router;
  };
  return graph.loss_key.empty() && !graph.autocast && std::ranges::none_of(graph.nodes, is_newer)
             ? 1
             : 2;
}

}  // namespace

v1::Graph ToProto(const Graph& graph, Symbols& symbols) {
  v1::Graph proto;
  proto.set_format_version(FormatOf(graph));
  for (const Input& input : graph.inputs) {
    *proto.add_inputs() = ToProto(input, graph.value_names[input.value], symbols);
    if (!graph.has_input_types) proto.mutable_inputs()->rbegin()->clear_type();
  }
  for (const Node& node : graph.nodes) WriteNode(node, graph, symbols, *proto.add_nodes());
  for (ValueId value : graph.outputs) proto.add_outputs(graph.value_names[value]);
  for (const FixedArgument& fixed : graph.fixed_arguments) {
    *proto.add_fixed_arguments() = ToProto(fixed);
  }
  for (const OutputName& output : graph.output_names) proto.add_output_names(output.name);
  proto.set_loss_key(graph.loss_key);
  if (graph.autocast) proto.set_autocast(graph.autocast->name());
  if (graph.evaluation) *proto.mutable_evaluation() = ToProto(*graph.evaluation);
  return proto;
}

v1::Graph ToProto(const Graph& graph) {
  Symbols symbols = graph.symbols;
  v1::Graph proto = ToProto(graph, symbols);
  for (const Symbol& symbol : symbols) *proto.add_sizes() = ToProto(symbol);
  Assign(graph.guards, proto.mutable_guards());
  return proto;
}

v1::Size ToProto(const Symbol& symbol) {
  v1::Size proto;
  proto.set_op(EnumToProto<v1::SizeOp>(symbol.op));
  Assign(symbol.operands, proto.mutable_operands());
  proto.set_value(symbol.value);
  proto.set_name(symbol.name);
  for (const auto& [axis, blocks] : symbol.cuts) {
    v1::Cut& cut = *proto.add_cuts();
    cut.set_axis(axis);
    cut.set_blocks(blocks);
  }
  return proto;
}

v1::TensorType ToProto(const TensorType& type) {
  v1::TensorType proto;
  proto.set_dtype(type.dtype.name());
  Assign(type.shape, proto.mutable_shape());
  Assign(type.strides, proto.mutable_strides());
  return proto;
}

v1::Input ToProto(const Input& input, const std::string& name, Symbols& symbols) {
  v1::Input proto;
  proto.set_name(name);
  proto.set_kind(EnumToProto<v1::InputKind>(input.kind));
  *proto.mutable_type() = SizedType(input.type, symbols);
  Assign(input.aliases, proto.mutable_aliases());
  proto.set_requires_grad(input.requires_grad);
  proto.set_argument(input.argument);
  proto.set_data(input.data);
  if (input.pad) proto.set_pad(*input.pad);
  return proto;
}

v1::FixedArgument ToProto(const FixedArgument& argument) {
  v1::FixedArgument proto;
  proto.set_argument(argument.argument);
  proto.set_value(argument.value);
  return proto;
}

v1::Split ToProto(const Split& split) {
  v1::Split proto;
  proto.set_dim(split.dim);
  proto.set_blocks(split.blocks);
  return proto;
}

}  // namespace meshplan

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

// In the order of Argument::MemoryFormat.
constexpr std::array<std::string_view, 4> kMemoryFormats = {"contiguous_format", "preserve_format",
                                                            "channels_last", "channels_last_3d"};

absl::StatusOr<TensorType> ReadType(std::string_view field, const v1::TensorType& proto) {
  ASSIGN_OR_RETURN(const DType dtype, ReadDType(absl::StrCat(field, ".dtype"), proto.dtype()));
  return TensorType{dtype, Shape(proto.shape().begin(), proto.shape().end()),
                    Shape(proto.strides().begin(), proto.strides().end())};
}

absl::StatusOr<Input> ReadInput(const v1::Input& proto, GraphBuilder& builder) {
  if (!v1::InputKind_IsValid(proto.kind())) return Invalid("kind ", proto.kind(), " is unknown");
  ASSIGN_OR_RETURN(const TensorType type, ReadType("type", proto.type()));
  const auto kind = static_cast<InputKind>(std::max(proto.kind(), v1::INPUT_KIND_USER) - 1);
  return Input{
      .value = builder.Value(proto.name()),
      .kind = kind,
      .type = type,
      .requires_grad = proto.has_requires_grad()
                           ? proto.requires_grad()
                           : kind == InputKind::kParameter && type.dtype.is_differentiable(),
      .aliases = {proto.aliases().begin(), proto.aliases().end()},
      .argument = proto.argument(),
      .data = proto.data(),
      .pad = proto.has_pad() ? std::optional(proto.pad()) : std::nullopt,
  };
}

absl::StatusOr<Argument::List> ReadArguments(
    const google::protobuf::RepeatedPtrField<v1::Argument>& protos, GraphBuilder& builder);

absl::StatusOr<Argument> ReadUnnamed(const v1::Argument& proto, GraphBuilder& builder) {
  switch (proto.kind_case()) {
    case v1::Argument::KIND_NOT_SET:
      break;
    case v1::Argument::kValue:
      return builder.Operand(proto.value());
    case v1::Argument::kInteger:
      return Argument{proto.integer()};
    case v1::Argument::kReal:
      return Argument{proto.real()};
    case v1::Argument::kBoolean:
      return Argument{proto.boolean()};
    case v1::Argument::kText:
      return Argument{proto.text()};
    case v1::Argument::kDtype: {
      ASSIGN_OR_RETURN(const DType dtype, ReadDType("an argument's dtype", proto.dtype()));
      return Argument{dtype};
    }
    case v1::Argument::kDevice:
      return Argument{Argument::Device{}};
    case v1::Argument::kLayout:
      if (proto.layout() == "strided") return Argument{Argument::StridedLayout{}};
      return Invalid("layout is ", Quoted(proto.layout()), ", but only strided is supported");
    case v1::Argument::kMemoryFormat: {
      const auto found = std::ranges::find(kMemoryFormats, proto.memory_format());
      if (found == kMemoryFormats.end()) {
        return Invalid("memory_format is ", Quoted(proto.memory_format()), ", but must be one of ",
                       absl::StrJoin(kMemoryFormats, ", "));
      }
      return Argument{static_cast<Argument::MemoryFormat>(found - kMemoryFormats.begin())};
    }
    case v1::Argument::kList: {
      ASSIGN_OR_RETURN(Argument::List items, ReadArguments(proto.list().items(), builder));
      return Argument{std::move(items)};
    }
    case v1::Argument::kCoordinate:
      return Invalid("a coordinate belongs in a plan's program, not in a request's graph");
  }
  return Argument{};
}

absl::StatusOr<Argument::List> ReadArguments(
    const google::protobuf::RepeatedPtrField<v1::Argument>& protos, GraphBuilder& builder) {
  Argument::List args;
  args.reserve(protos.size());
  for (const v1::Argument& proto : protos) {
    ASSIGN_OR_RETURN(args.emplace_back(), ReadUnnamed(proto, builder));
    args.back().name = proto.name();
  }
  return args;
}

absl::StatusOr<OpRule> ReadRule(const v1::OpRule& proto) {
  OpRule rule{.saved_operands = {proto.saved_operands().begin(), proto.saved_operands().end()},
              .saved_outputs = {proto.saved_outputs().begin(), proto.saved_outputs().end()},
              .saved_bytes = proto.saved_bytes(),
              .fwd_flop = proto.fwd_flop(),
              .bwd_flop = proto.bwd_flop(),
              .is_matmul = proto.is_matmul(),
              .sharding = proto.sharding()};
  for (const v1::TensorType& type : proto.outputs()) {
    ASSIGN_OR_RETURN(rule.outputs.emplace_back(), ReadType("rule.outputs", type));
  }
  return rule;
}

absl::StatusOr<Graph> ReadBackward(const v1::Graph& proto, const GraphLimits& limits) {
  if (proto.has_evaluation() || std::ranges::any_of(proto.nodes(), &v1::Node::has_backward)) {
    return Invalid("it cannot hold further graphs");
  }
  return FromProto(proto, limits);
}

absl::StatusOr<Node> ReadNode(const v1::Node& proto, const GraphLimits& limits,
                              GraphBuilder& builder) {
  if (proto.has_collective() || proto.op() == kCollectiveOp) {
    return Invalid("a collective belongs in a plan's program, not in a request's graph");
  }
  if (proto.has_seeding()) {
    return Invalid("seeding belongs in a plan's program, not in a request's graph");
  }
  Node node{.name = proto.name(),
            .op = proto.op(),
            .overload = proto.overload() == "default" ? "" : proto.overload(),
            .module_path = proto.module_path(),
            .no_grad = proto.no_grad(),
            .keeps_dtype = proto.keeps_dtype(),
            .balances_router = proto.balances_router()};
  ASSIGN_OR_RETURN(node.args, ReadArguments(proto.args(), builder));
  for (const std::string& name : proto.outputs()) node.outputs.push_back(builder.Value(name));
  if (!proto.autocast().empty()) {
    ASSIGN_OR_RETURN(node.autocast, ReadDType("autocast", proto.autocast()));
  }
  if (proto.has_rule()) {
    ASSIGN_OR_RETURN(node.rule, ReadRule(proto.rule()));
  }
  if (proto.has_backward()) {
    ASSIGN_OR_RETURN(Graph backward, ReadBackward(proto.backward(), limits), "backward: ");
    node.backward = std::make_shared<const Graph>(std::move(backward));
  }
  return node;
}

void WriteArgument(const Argument& arg, const Graph& graph, v1::Argument& proto) {
  if (!arg.name.empty()) proto.set_name(arg.name);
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
                   for (const Argument& item : items) WriteArgument(item, graph, *list.add_items());
                 },
                 [&](const Argument::Coordinate& coordinate) {
                   Assign(coordinate.axes, proto.mutable_coordinate()->mutable_axes());
                 },
             },
             arg.data);
}

v1::Collective ToProto(const Collective& collective) {
  using enum CollectiveKind;
  const auto reads_split = [](CollectiveKind kind) {
    return kind == kPad || kind == kAllGather || kind == kAllToAll;
  };
  const auto writes_split = [](CollectiveKind kind) {
    return kind == kSlice || kind == kReduceScatter || kind == kAllToAll;
  };
  v1::Collective proto;
  proto.add_axes(collective.axis);
  proto.set_size(collective.size);
  proto.set_forward(EnumToProto<v1::CollectiveKind>(collective.forward));
  proto.set_backward(EnumToProto<v1::CollectiveKind>(collective.backward));
  if (reads_split(collective.forward) || writes_split(collective.backward)) {
    *proto.mutable_source() = meshplan::ToProto(collective.source);
  }
  if (writes_split(collective.forward) || reads_split(collective.backward)) {
    *proto.mutable_target() = meshplan::ToProto(collective.target);
  }
  return proto;
}

void WriteRule(const OpRule& rule, v1::OpRule& proto) {
  for (const TensorType& type : rule.outputs) *proto.add_outputs() = meshplan::ToProto(type);
  Assign(rule.saved_operands, proto.mutable_saved_operands());
  Assign(rule.saved_outputs, proto.mutable_saved_outputs());
  proto.set_saved_bytes(rule.saved_bytes);
  proto.set_fwd_flop(rule.fwd_flop);
  proto.set_bwd_flop(rule.bwd_flop);
  proto.set_is_matmul(rule.is_matmul);
  proto.set_sharding(rule.sharding);
}

void WriteNode(const Node& node, const Graph& graph, v1::Node& proto) {
  proto.set_name(node.name);
  proto.set_op(node.op);
  proto.set_overload(node.overload);
  for (const Argument& arg : node.args) WriteArgument(arg, graph, *proto.add_args());
  for (ValueId value : node.outputs) proto.add_outputs(graph.value_names[value]);
  proto.set_module_path(node.module_path);
  proto.set_no_grad(node.no_grad);
  if (node.autocast) proto.set_autocast(node.autocast->name());
  if (node.rule) WriteRule(*node.rule, *proto.mutable_rule());
  if (node.backward) *proto.mutable_backward() = meshplan::ToProto(*node.backward);
  proto.set_keeps_dtype(node.keeps_dtype);
  proto.set_balances_router(node.balances_router);
  if (node.collective) *proto.mutable_collective() = ToProto(*node.collective);
  if (node.seed_axes) Assign(*node.seed_axes, proto.mutable_seeding()->mutable_axes());
}

// The oldest format that can hold it, so that a stored graph keeps its fingerprint.
int FormatOf(const Graph& graph) {
  const auto is_newer = [](const Node& node) {
    return node.backward || node.keeps_dtype || node.balances_router;
  };
  return graph.loss_key.empty() && !graph.autocast && std::ranges::none_of(graph.nodes, is_newer)
             ? 1
             : 2;
}

}  // namespace

absl::StatusOr<Graph> FromProto(const v1::Graph& proto, const GraphLimits& limits) {
  if (proto.format_version() < 0 || proto.format_version() > kFormatVersion) {
    return Invalid("graph.format_version is ", proto.format_version(),
                   ", but the newest that this server reads is ", kFormatVersion);
  }
  GraphBuilder builder;
  for (const v1::Input& input : proto.inputs()) {
    ASSIGN_OR_RETURN(Input read, ReadInput(input, builder), "input ", Quoted(input.name()), ": ");
    builder.AddInput(std::move(read));
  }
  for (const v1::Node& node : proto.nodes()) {
    ASSIGN_OR_RETURN(Node read, ReadNode(node, limits, builder), "node ", Quoted(node.name()),
                     ": ");
    builder.AddNode(std::move(read));
  }
  for (const std::string& name : proto.outputs()) builder.AddOutput(name);
  for (const v1::FixedArgument& fixed : proto.fixed_arguments()) {
    builder.AddFixedArgument({fixed.argument(), fixed.value()});
  }
  for (const std::string& name : proto.output_names()) builder.NameOutput(name);
  builder.SetLossKey(proto.loss_key());
  ASSIGN_OR_RETURN(Graph graph, std::move(builder).Build(limits));
  if (!proto.autocast().empty()) {
    ASSIGN_OR_RETURN(graph.autocast, ReadDType("graph.autocast", proto.autocast()));
  }
  if (!proto.has_evaluation()) return graph;
  if (proto.evaluation().has_evaluation()) return Invalid("graph.evaluation has one of its own");
  Graph evaluation;
  if (!proto.evaluation().nodes().empty()) {
    ASSIGN_OR_RETURN(evaluation, FromProto(proto.evaluation(), limits), "graph.evaluation: ");
  }
  graph.evaluation = std::make_shared<const Graph>(std::move(evaluation));
  return graph;
}

v1::Graph ToProto(const Graph& graph) {
  v1::Graph proto;
  proto.set_format_version(FormatOf(graph));
  for (const Input& input : graph.inputs) {
    *proto.add_inputs() = ToProto(input, graph.value_names[input.value]);
  }
  for (const Node& node : graph.nodes) WriteNode(node, graph, *proto.add_nodes());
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

absl::StatusOr<DType> ReadDType(std::string_view field, std::string_view name) {
  if (const std::optional<DType> dtype = DType::Named(name)) return *dtype;
  return Invalid(field, " is ", Quoted(name), ", which is no dtype such as float32 or int64");
}

v1::TensorType ToProto(const TensorType& type) {
  v1::TensorType proto;
  proto.set_dtype(type.dtype.name());
  Assign(type.shape, proto.mutable_shape());
  Assign(type.strides, proto.mutable_strides());
  return proto;
}

v1::Input ToProto(const Input& input, const std::string& name) {
  v1::Input proto;
  proto.set_name(name);
  proto.set_kind(EnumToProto<v1::InputKind>(input.kind));
  *proto.mutable_type() = ToProto(input.type);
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

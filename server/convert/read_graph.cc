#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <utility>

#include "absl/functional/overload.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/graph/arg.h"
#include "core/graph/builder.h"
#include "server/convert/convert.h"

namespace meshplan {
namespace {

absl::StatusOr<Symbols> ReadSymbols(const v1::Graph& proto, const GraphLimits& limits) {
  RETURN_IF_ERROR(CheckLimit("the size of graph.sizes", proto.sizes_size(), limits.list_length));
  Symbols symbols;
  for (const v1::Size& size : proto.sizes()) {
    if (size.op() == v1::SIZE_OP_UNSPECIFIED || !v1::SizeOp_IsValid(size.op())) {
      return Invalid("graph.sizes[", symbols.size(), "] has no valid op");
    }
    RETURN_IF_ERROR(
        CheckLimit("the length of a size's name", size.name().size(), limits.name_length));
    symbols.push_back({static_cast<Symbol::Op>(size.op() - 1),
                       {size.operands().begin(), size.operands().end()},
                       size.value(),
                       size.name()});
    symbols.back().cuts.resize(size.cuts_size());
  }
  RETURN_IF_ERROR(Evaluate(symbols), "graph.");
  for (SymbolId guard : proto.guards()) {
    if (guard < 0 || guard >= symbols.size() || symbols[guard].value == 0) {
      return Invalid("graph.guards has ", guard, ", which is no size that the largest batch meets");
    }
  }
  return symbols;
}

absl::StatusOr<Sizes> ReadSizes(absl::Span<const SymbolId> ids, const Symbols& symbols) {
  Sizes sizes;
  for (SymbolId id : ids) {
    ASSIGN_OR_RETURN(sizes.emplace_back(), SizeOf(symbols, id));
  }
  return sizes;
}

absl::StatusOr<TensorType> ReadType(std::string_view field, const v1::TensorType& proto,
                                    const Symbols& symbols) {
  ASSIGN_OR_RETURN(const DType dtype, ReadDType(absl::StrCat(field, ".dtype"), proto.dtype()));
  ASSIGN_OR_RETURN(Sizes sizes, ReadSizes(proto.sizes(), symbols), field, ".sizes: ");
  if (std::ranges::none_of(sizes, &Size::varies)) sizes.clear();
  return TensorType{dtype, Shape(proto.shape().begin(), proto.shape().end()),
                    Shape(proto.strides().begin(), proto.strides().end()), std::move(sizes)};
}

absl::StatusOr<Input> ReadInput(const v1::Input& proto, const Symbols& symbols,
                                GraphBuilder& builder) {
  if (!v1::InputKind_IsValid(proto.kind())) return Invalid("kind ", proto.kind(), " is unknown");
  ASSIGN_OR_RETURN(const TensorType type, ReadType("type", proto.type(), symbols));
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
    const google::protobuf::RepeatedPtrField<v1::Argument>& protos, const Symbols& symbols,
    GraphBuilder& builder);

absl::StatusOr<Argument> ReadUnnamed(const v1::Argument& proto, const Symbols& symbols,
                                     GraphBuilder& builder) {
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
      ASSIGN_OR_RETURN(Argument::List items, ReadArguments(proto.list().items(), symbols, builder));
      return Argument{std::move(items)};
    }
    case v1::Argument::kSize: {
      ASSIGN_OR_RETURN(const Size size, SizeOf(symbols, proto.size()));
      return Arg(size);
    }
    case v1::Argument::kRealSize: {
      const SymbolId id = proto.real_size();
      if (id < 0 || id >= symbols.size()) return Invalid("there is no size ", id);
      return Argument{symbols[id].value, "", Size(Digits{{1, id}})};
    }
    case v1::Argument::kCoordinate:
      return Invalid("a coordinate belongs in a plan's program, not in a request's graph");
  }
  return Argument{};
}

absl::StatusOr<Argument::List> ReadArguments(
    const google::protobuf::RepeatedPtrField<v1::Argument>& protos, const Symbols& symbols,
    GraphBuilder& builder) {
  Argument::List args;
  args.reserve(protos.size());
  for (const v1::Argument& proto : protos) {
    ASSIGN_OR_RETURN(args.emplace_back(), ReadUnnamed(proto, symbols, builder));
    args.back().name = proto.name();
  }
  return args;
}

absl::StatusOr<OpRule> ReadRule(const v1::OpRule& proto, const Symbols& symbols) {
  OpRule rule{.saved_operands = {proto.saved_operands().begin(), proto.saved_operands().end()},
              .saved_outputs = {proto.saved_outputs().begin(), proto.saved_outputs().end()},
              .saved_bytes = proto.saved_bytes(),
              .fwd_flop = proto.fwd_flop(),
              .bwd_flop = proto.bwd_flop(),
              .is_matmul = proto.is_matmul(),
              .sharding = proto.sharding()};
  for (const v1::TensorType& type : proto.outputs()) {
    ASSIGN_OR_RETURN(rule.outputs.emplace_back(), ReadType("rule.outputs", type, symbols));
  }
  return rule;
}

absl::StatusOr<Graph> ReadNodes(const v1::Graph& proto, const GraphLimits& limits,
                                const Symbols& symbols);

absl::StatusOr<Graph> ReadBackward(const v1::Graph& proto, const GraphLimits& limits,
                                   const Symbols& symbols) {
  if (proto.has_evaluation() || std::ranges::any_of(proto.nodes(), &v1::Node::has_backward)) {
    return Invalid("it cannot hold further graphs");
  }
  return ReadNodes(proto, limits, symbols);
}

absl::StatusOr<Node> ReadNode(const v1::Node& proto, const GraphLimits& limits,
                              const Symbols& symbols, GraphBuilder& builder) {
  if (proto.has_collective() || proto.op() == kCollectiveOp) {
    return Invalid("a collective belongs in a plan's program, not in a request's graph");
  }
  if (proto.has_body() || proto.op() == kForChunksOp || proto.op() == kCompiledOp ||
      proto.op() == kLaterRoundsOp || proto.op() == kRoutedExpertsOp || proto.op() == kTiledOp) {
    return Invalid("a node with a body belongs in a plan's program, not in a request's graph");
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
  ASSIGN_OR_RETURN(node.args, ReadArguments(proto.args(), symbols, builder));
  for (const std::string& name : proto.outputs()) node.outputs.push_back(builder.Value(name));
  for (const v1::Sizes& shape : proto.shapes()) {
    ASSIGN_OR_RETURN(node.shapes.emplace_back(), ReadSizes(shape.sizes(), symbols), "shapes: ");
  }
  if (!proto.autocast().empty()) {
    ASSIGN_OR_RETURN(node.autocast, ReadDType("autocast", proto.autocast()));
  }
  if (proto.has_rule()) {
    ASSIGN_OR_RETURN(node.rule, ReadRule(proto.rule(), symbols));
  }
  if (proto.has_backward()) {
    ASSIGN_OR_RETURN(Graph backward, ReadBackward(proto.backward(), limits, symbols), "backward: ");
    node.backward = std::make_shared<const Graph>(std::move(backward));
  }
  return node;
}

absl::StatusOr<Graph> ReadNodes(const v1::Graph& proto, const GraphLimits& limits,
                                const Symbols& symbols) {
  GraphBuilder builder;
  for (const v1::Input& input : proto.inputs()) {
    ASSIGN_OR_RETURN(Input read, ReadInput(input, symbols, builder), "input ", Quoted(input.name()),
                     ": ");
    builder.AddInput(std::move(read));
  }
  for (const v1::Node& node : proto.nodes()) {
    ASSIGN_OR_RETURN(Node read, ReadNode(node, limits, symbols, builder), "node ",
                     Quoted(node.name()), ": ");
    builder.AddNode(std::move(read));
  }
  for (const std::string& name : proto.outputs()) builder.AddOutput(name);
  for (const v1::FixedArgument& fixed : proto.fixed_arguments()) {
    builder.AddFixedArgument({fixed.argument(), fixed.value()});
  }
  for (const std::string& name : proto.output_names()) builder.NameOutput(name);
  builder.SetLossKey(proto.loss_key());
  return std::move(builder).Build(limits);
}

}  // namespace

absl::StatusOr<Graph> FromProto(const v1::Graph& proto, const GraphLimits& limits) {
  if (proto.format_version() < 0 || proto.format_version() > kFormatVersion) {
    return Invalid("graph.format_version is ", proto.format_version(),
                   ", but the newest that this server reads is ", kFormatVersion);
  }
  ASSIGN_OR_RETURN(Symbols symbols, ReadSymbols(proto, limits));
  ASSIGN_OR_RETURN(Graph graph, ReadNodes(proto, limits, symbols));
  graph.symbols = std::move(symbols);
  graph.guards.assign(proto.guards().begin(), proto.guards().end());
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

absl::StatusOr<DType> ReadDType(std::string_view field, std::string_view name) {
  if (const std::optional<DType> dtype = DType::Named(name)) return *dtype;
  return Invalid(field, " is ", Quoted(name), ", which is no dtype such as float32 or int64");
}

}  // namespace meshplan

#include "core/torch/ops/operator.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_replace.h"
#include "core/base/status.h"
#include "core/torch/ops/own_operators.h"
#include "core/torch/ops/pointwise.h"
#include "core/torch/ops/torch_types.h"

namespace meshplan {
namespace {

using Names = std::initializer_list<std::string_view>;

constexpr Names kAssertions = {"aten::_assert_async", "aten::_assert_scalar",
                               "aten::_assert_tensor_metadata"};

// The beginnings of names. The first read a file or change which storage a tensor has. The others
// are LibTorch's internals, which crash on arguments that they do not expect.
constexpr Names kForbidden = {"aten::from_file",  "aten::set",
                              "aten::resize_",    "aten::_resize_output",
                              "aten::_foreach_",  "aten::_new_zeros_with",
                              "aten::_nnpack_",   "aten::_remove_batch_dim",
                              "aten::_saturate_", "aten::_stack",
                              "aten::fbgemm_",    "aten::quantized_"};

// Python lets a number stand for a tensor in these.
constexpr Names kTakeNumbers = {
    "aten::add",      "aten::add_",      "aten::sub",          "aten::sub_",
    "aten::subtract", "aten::subtract_", "aten::mul",          "aten::mul_",
    "aten::multiply", "aten::multiply_", "aten::div",          "aten::div_",
    "aten::divide",   "aten::divide_",   "aten::true_divide",  "aten::true_divide_",
    "aten::copy",     "aten::copy_",     "aten::floor_divide", "aten::floor_divide_"};

// In the order of Argument::MemoryFormat.
constexpr at::MemoryFormat kMemoryFormats[] = {
    at::MemoryFormat::Contiguous, at::MemoryFormat::Preserve, at::MemoryFormat::ChannelsLast,
    at::MemoryFormat::ChannelsLast3d};

bool IsAmong(const c10::FunctionSchema& schema, Names names) {
  return std::ranges::find(names, schema.name()) != names.end();
}

template <typename... Kinds>
bool Is(const Argument& arg) {
  return (std::holds_alternative<Kinds>(arg.data) || ...);
}

const c10::Type& Required(const c10::Type& type) {
  return type.kind() == c10::TypeKind::OptionalType ? *type.containedType(0) : type;
}

bool IsWritten(const c10::Argument& formal) {
  return formal.alias_info() != nullptr && formal.alias_info()->isWrite();
}

absl::Status CheckAllowed(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  if (IsAmong(schema, kAssertions) || schema.name().starts_with("meshplan::"))
    return absl::OkStatus();
  if (op.hasTag(at::Tag::data_dependent_output)) {
    return Invalid(kNeedsValues);
  }
  const auto holds_tensors = [](const c10::Argument& result) {
    const c10::Type& type = *result.type();
    const bool is_list = type.kind() == c10::TypeKind::ListType;
    return (is_list ? *type.containedType(0) : type).kind() == c10::TypeKind::TensorType;
  };
  const auto begins_name = [&](std::string_view start) { return schema.name().starts_with(start); };
  if (std::ranges::any_of(kForbidden, begins_name) || schema.name().ends_with("_backward") ||
      std::ranges::none_of(schema.returns(), holds_tensors)) {
    return Invalid("this operator is not allowed in a graph");
  }
  return absl::OkStatus();
}

bool Fits(const Argument& arg, const c10::Type& type) {
  switch (type.kind()) {
    case c10::TypeKind::OptionalType:
      return Is<Argument::None>(arg) || Fits(arg, Required(type));
    case c10::TypeKind::ListType:
      return Is<Argument::List>(arg) &&
             std::ranges::all_of(std::get<Argument::List>(arg.data), [&](const Argument& item) {
               return Fits(item, *type.containedType(0));
             });
    case c10::TypeKind::TensorType:
      return Is<Argument::Value>(arg);
    case c10::TypeKind::IntType:
    case c10::TypeKind::SymIntType:
      return Is<int64_t>(arg);
    case c10::TypeKind::FloatType:
      return Is<double, int64_t>(arg);
    case c10::TypeKind::NumberType:
      return Is<double, int64_t, bool>(arg);
    case c10::TypeKind::BoolType:
    case c10::TypeKind::SymBoolType:
      return Is<bool>(arg);
    case c10::TypeKind::StringType:
      return Is<std::string>(arg);
    case c10::TypeKind::ScalarTypeType:
      return Is<DType>(arg);
    case c10::TypeKind::DeviceObjType:
      return Is<Argument::Device>(arg);
    case c10::TypeKind::LayoutType:
      return Is<Argument::StridedLayout>(arg);
    case c10::TypeKind::MemoryFormatType:
      return Is<Argument::MemoryFormat>(arg);
    default:
      return false;
  }
}

Argument FromDefault(const c10::IValue& value, const c10::Type& type) {
  if (value.isNone()) return {};
  switch (Required(type).kind()) {
    case c10::TypeKind::ScalarTypeType:
      return {DTypeOf(value.toScalarType())};
    case c10::TypeKind::LayoutType:
      return {Argument::StridedLayout{}};
    case c10::TypeKind::MemoryFormatType:
      return {static_cast<Argument::MemoryFormat>(
          std::ranges::find(kMemoryFormats, value.toMemoryFormat()) - kMemoryFormats)};
    default:
      break;
  }
  if (value.isBool()) return {value.toBool()};
  if (value.isInt()) return {value.toInt()};
  if (value.isDouble()) return {value.toDouble()};
  if (value.isString()) return {value.toStringRef()};
  Argument::List items;
  for (const c10::IValue& item : value.toListRef()) {
    items.push_back(FromDefault(item, *Required(type).containedType(0)));
  }
  return {std::move(items)};
}

// For each argument of the schema, the node's, or null.
absl::StatusOr<std::vector<const Argument*>> Match(const Node& node,
                                                   const c10::FunctionSchema& schema) {
  const std::vector<c10::Argument>& formals = schema.arguments();
  std::vector<const Argument*> given(formals.size());
  for (size_t i = 0; i < node.args.size(); ++i) {
    const Argument& arg = node.args[i];
    size_t index = i;
    if (!arg.name.empty()) {
      index = std::ranges::find(formals, arg.name, &c10::Argument::name) - formals.begin();
      if (index == formals.size()) return Invalid("it has no argument ", Quoted(arg.name));
    } else if (i >= formals.size() || formals[i].kwarg_only()) {
      return Invalid("too many positional arguments");
    }
    if (given[index] != nullptr) {
      return Invalid("the argument ", Quoted(formals[index].name()), " is given twice");
    }
    given[index] = &arg;
  }
  return given;
}

// Turns arguments that fit their types into LibTorch's.
struct Boxer {
  absl::Span<const at::Tensor> values;
  at::Device device;

  c10::IValue Box(const Argument& arg, const c10::Type& type) const {
    return std::visit([&](const auto& data) { return Box(data, Required(type)); }, arg.data);
  }

  c10::IValue Box(Argument::None, const c10::Type&) const { return {}; }
  c10::IValue Box(const Argument::Coordinate& device, const c10::Type&) const {
    return device.parts - 1;
  }
  c10::IValue Box(Argument::Value value, const c10::Type&) const { return values[value.id]; }
  c10::IValue Box(const std::string& text, const c10::Type&) const { return text; }
  c10::IValue Box(DType dtype, const c10::Type&) const { return ToTorch(dtype); }
  c10::IValue Box(Argument::Device, const c10::Type&) const { return device; }
  c10::IValue Box(Argument::StridedLayout, const c10::Type&) const { return at::kStrided; }
  c10::IValue Box(Argument::MemoryFormat format, const c10::Type&) const {
    return kMemoryFormats[static_cast<int>(format)];
  }

  template <typename Number>
    requires std::is_arithmetic_v<Number>
  c10::IValue Box(Number number, const c10::Type& type) const {
    if (type.kind() == c10::TypeKind::TensorType) return at::native::wrapped_scalar_tensor(number);
    if (type.kind() == c10::TypeKind::FloatType) return static_cast<double>(number);
    return number;
  }

  c10::IValue Box(const Argument::List& items, const c10::Type& type) const {
    const c10::TypePtr item_type = type.containedType(0);
    const bool is_sizes = item_type->kind() == c10::TypeKind::SymIntType;
    c10::impl::GenericList list(is_sizes ? c10::IntType::get() : item_type);
    list.reserve(items.size());
    for (const Argument& item : items) list.push_back(Box(item, *item_type));
    return list;
  }
};

std::optional<c10::OperatorHandle> FindOperator(const Node& node) {
  return c10::Dispatcher::singleton().findSchema({absl::StrReplaceAll(node.op, {{".", "::"}}),
                                                  node.overload == "default" ? "" : node.overload});
}

}  // namespace

absl::StatusOr<Operator> Operator::Bind(const Node& node) {
  if (node.op.starts_with("meshplan.")) RegisterOwnOperators();
  // An operator of a newer ATen comes with a rule, as a user's does.
  const bool is_newer = node.op.starts_with("aten.") && node.is_custom() && !FindOperator(node);
  if (!is_newer && (node.op.starts_with("aten.") || node.op.starts_with("meshplan."))) {
    return BindBuiltIn(node);
  }
  if (!node.is_custom()) {
    return Invalid("only aten operators are built in; give the node a rule with its outputs");
  }
  Operator op;
  op.args_ = node.args;
  return op;
}

absl::StatusOr<Operator> Operator::BindBuiltIn(const Node& node) {
  const std::optional<c10::OperatorHandle> handle = FindOperator(node);
  if (!handle) {
    return Invalid("unknown operator",
                   node.overload.empty() ? ", or it needs an overload" : " or overload");
  }
  RETURN_IF_ERROR(CheckAllowed(*handle));

  const c10::FunctionSchema& schema = handle->schema();
  if (node.is_custom() && schema.hasAnyAliasInfo()) {
    return Invalid("it may return or write an operand, which a rule with outputs cannot describe");
  }
  ASSIGN_OR_RETURN(const std::vector<const Argument*> given, Match(node, schema));
  const bool has_operands = !node.Operands().empty();
  Operator op;
  op.handle_ = std::make_shared<c10::OperatorHandle>(*handle);
  op.args_.reserve(given.size());
  for (size_t i = 0; i < given.size(); ++i) {
    const c10::Argument& formal = schema.arguments()[i];
    const c10::Type& type = *formal.real_type();
    if (given[i] == nullptr && !formal.default_value()) {
      return Invalid("the argument ", Quoted(formal.name()), " is missing");
    }
    Argument arg = given[i] != nullptr ? *given[i] : FromDefault(*formal.default_value(), type);
    // The last device has the most to do, where devices differ.
    if (const auto* device = std::get_if<Argument::Coordinate>(&arg.data))
      arg.data = int64_t{device->parts - 1};
    if (formal.N() && Is<int64_t>(arg))
      arg = {Argument::List(*formal.N(), {arg.data, "", arg.size})};
    // A graph has one device, so a factory without one must not make its tensor on the host.
    if (!has_operands && Required(type).kind() == c10::TypeKind::DeviceObjType) {
      arg.data = Argument::Device{};
    }
    const bool is_wrapped = type.kind() == c10::TypeKind::TensorType &&
                            Is<double, int64_t, bool>(arg) && has_operands && !IsWritten(formal) &&
                            IsAmong(schema, kTakeNumbers);
    if (given[i] != nullptr && !is_wrapped && !Fits(arg, type)) {
      return Invalid("the argument ", Quoted(formal.name()), " must be of type ", type.str());
    }
    arg.name = formal.name();
    op.args_.push_back(std::move(arg));
  }
  return op;
}

bool Operator::is_pointwise() const { return handle_ && IsPointwise(*handle_); }

std::vector<ValueId> Operator::WrittenOperands() const {
  if (!handle_) return {};
  Node written;
  for (size_t i = 0; i < args_.size(); ++i) {
    if (IsWritten(handle_->schema().arguments()[i])) written.args.push_back(args_[i]);
  }
  return written.Operands();
}

Tensors Operator::Call(absl::Span<const at::Tensor> values, at::Device device) const {
  const c10::FunctionSchema& schema = handle_->schema();
  if (schema.returns().empty()) return {};  // An assertion.

  const Boxer boxer{values, device};
  c10::Stack stack;
  stack.reserve(args_.size());
  for (size_t i = 0; i < args_.size(); ++i) {
    stack.push_back(boxer.Box(args_[i], *schema.arguments()[i].real_type()));
  }
  handle_->callBoxed(stack);

  Tensors outputs;
  for (const c10::IValue& result : stack) {
    if (result.isTensor()) outputs.push_back(result.toTensor());
    if (!result.isTensorList()) continue;
    for (const c10::IValue& item : result.toListRef()) outputs.push_back(item.toTensor());
  }
  return outputs;
}

}  // namespace meshplan

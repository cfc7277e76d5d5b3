#include "core/graph/key.h"

#include <bit>
#include <functional>
#include <variant>

#include "absl/functional/overload.h"

namespace meshplan {

Key& Key::Add(int64_t number) {
  bytes_.append(reinterpret_cast<const char*>(&number), sizeof(number));
  return *this;
}

Key& Key::Add(std::string_view text) {
  Add(text.size()).bytes_.append(text);
  return *this;
}

Key& Key::Add(absl::Span<const int64_t> numbers) {
  Add(numbers.size());
  for (int64_t number : numbers) Add(number);
  return *this;
}

Key& Key::Add(const TensorType& type) {
  Add(type.dtype.name()).Add(type.shape).Add(type.strides).Add(type.sizes.size());
  for (const Size& size : type.sizes) AddSymbols(size);
  return *this;
}

void Key::AddSymbols(const Size& size) {
  if (size.varies()) {
    for (const Digit& digit : size.digits()) {
      bytes_.push_back(digit.is_end ? 'e' : 'd');
      Add(digit.symbol).Add(digit.bound).Add(digit.cuts.size());
      for (const auto& [axis, blocks] : digit.cuts) Add(axis).Add(blocks);
    }
  }
  bytes_.push_back('.');
}

Key& Key::Add(const Node& node, absl::FunctionRef<int64_t(ValueId)> number) {
  Add(node.op).Add(node.overload).Add(node.outputs.size()).Add(node.args.size());
  for (const Argument& argument : node.args) Add(argument, number);
  Add(node.no_grad).Add(node.autocast ? node.autocast->name() : "");
  Add(node.collective.has_value()).Add(node.seed_axes ? node.seed_axes->size() : -1);
  if (const auto& c = node.collective) {
    for (int axis : c->axes) Add(axis);
    Add({-1, c->size, static_cast<int>(c->forward), static_cast<int>(c->backward), c->source.dim,
         c->source.blocks, c->target.dim, c->target.blocks, c->overlaps});
    Add(c->uneven.size());
    for (const UnevenDimension& each : c->uneven) {
      Add(each.dim).AddSymbols(each.input);
      AddSymbols(each.output);
    }
  }
  for (int axis : node.seed_axes.value_or(Axes())) Add(axis);
  Add(node.rule.has_value());
  if (node.rule) Add(*node.rule);
  if (node.backward) Add(*node.backward);  // The op says whether there is one.
  if (node.body) Add(*node.body);
  return *this;
}

void Key::Add(const OpRule& rule) {
  Add(rule.outputs.size()).Add(rule.saved_operands.size()).Add(rule.saved_outputs.size());
  for (const TensorType& type : rule.outputs) Add(type);
  for (int operand : rule.saved_operands) Add(operand);
  for (int output : rule.saved_outputs) Add(output);
  Add({rule.saved_bytes, rule.fwd_flop, rule.bwd_flop, rule.is_matmul}).Add(rule.sharding);
}

Key& Key::Add(const Graph& graph) {
  Add(graph.inputs.size()).Add(graph.nodes.size()).Add(graph.outputs.size());
  for (const Input& input : graph.inputs) Add(input.value).Add(input.type).Add(input.requires_grad);
  for (const Node& node : graph.nodes) Add(node, std::identity());
  for (ValueId output : graph.outputs) Add(output);
  return *this;
}

Key& Key::Add(absl::Span<const Placement> placements) {
  Add(placements.size());
  for (const Placement& placement : placements) {
    for (const auto& [kind, split] : placement) Add(split.dim * 4 + kind).Add(split.blocks);
  }
  return *this;
}

void Key::Add(const Argument& argument, absl::FunctionRef<int64_t(ValueId)> number) {
  Add(argument.name).Add(argument.data.index()).AddSymbols(argument.size);
  std::visit(absl::Overload{
                 [&](Argument::Value value) { Add(number(value.id)); },
                 [&](int64_t integer) { Add(integer); },
                 [&](double real) { Add(std::bit_cast<int64_t>(real)); },
                 [&](bool boolean) { Add(boolean); },
                 [&](const std::string& text) { Add(std::string_view(text)); },
                 [&](DType dtype) { Add(dtype.name()); },
                 [&](Argument::MemoryFormat format) { Add(static_cast<int>(format)); },
                 [&](const Argument::List& list) {
                   Add(list.size());
                   for (const Argument& item : list) Add(item, number);
                 },
                 [&](const Argument::Coordinate& coordinate) {
                   Add(coordinate.parts).Add(coordinate.axes.size());
                   for (int axis : coordinate.axes) Add(axis);
                 },
                 [](Argument::None) {},
                 [](Argument::Device) {},
                 [](Argument::StridedLayout) {},
             },
             argument.data);
}

}  // namespace meshplan

#include "core/sharding/emitter.h"

#include <map>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/sharding/conversion.h"

namespace meshplan {
namespace {

// Whether a conversion changes the split of a dimension that has a symbol and another digit.
bool SplitsProduct(const TensorType& global, const Placement& from, const Placement& to) {
  const auto is_in_product = [&](const AxisPlacement& axis) {
    return axis.kind == AxisPlacement::kShard && global.sizes[axis.split.dim].digits().size() > 1;
  };
  for (size_t axis = 0; axis < from.size() && !global.sizes.empty(); ++axis) {
    if (from[axis] != to[axis] && (is_in_product(from[axis]) || is_in_product(to[axis])))
      return true;
  }
  return false;
}

// A tensor viewed with a dimension for each digit, so that an uneven share is a whole dimension.
struct DigitView {
  explicit DigitView(const TensorType& global) : sizes(global.sizes), type{global.dtype} {
    for (const Size& size : sizes) {
      first_dims.push_back(type.rank());
      for (const Digit& digit : size.digits()) {
        type.shape.push_back(digit.bound);
        type.sizes.emplace_back(Digits{digit});
      }
    }
  }

  Placement Placed(Placement placement) const {
    for (int axis : AxesOf(placement, AxisPlacement::kShard)) {
      Split& split = placement[axis].split;
      const auto [digit, blocks] = InDigits(sizes[split.dim].digits(), split.blocks);
      split = {first_dims[split.dim] + digit, blocks};
    }
    return placement;
  }

  Sizes sizes;
  TensorType type;
  std::vector<int> first_dims;  // By dimension of the tensor.
};

}  // namespace

Argument::List ListOf(std::span<const Value> values) {
  Argument::List list;
  for (const Value value : values) list.push_back({value});
  return list;
}

Value Emitter::Op(std::string_view op, const std::vector<Arg>& args, int outputs) {
  const std::pair<std::string_view, std::string_view> name = absl::StrSplit(op, '.');
  Node& node = graph_.nodes.emplace_back(like_);
  node.op = absl::StrReplaceAll(name.first, {{"::", "."}});
  if (node.op == name.first) node.op.insert(0, "aten.");
  node.overload = name.second;
  node.args = {args.begin(), args.end()};
  node.name += node.op.substr(node.op.find('.'));
  for (int i = 0; i < outputs; ++i) node.outputs.push_back(graph_.AddValue(node.name));
  return {node.outputs.front()};
}

Value Emitter::Op(std::string_view op, const std::vector<Arg>& args, const Sizes& shape) {
  const Value result = Op(op, args);
  last().shapes = {shape};
  return result;
}

Value Emitter::Exchange(Value value, const Collective& collective) {
  const Value result = Op("meshplan::collective", {{"self", value}});
  last().collective = collective;
  return result;
}

Value Emitter::Convert(Value value, const Placement& from, const Placement& to, const Mesh& mesh,
                       bool has_gradient, const TensorType& global) {
  if (!SplitsProduct(global, from, to)) {
    return AddCollectives(value, from, to, mesh, has_gradient, global);
  }
  const DigitView view(global);
  const Placement before = view.Placed(from), after = view.Placed(to);
  value = Op("reshape", {value, LocalType(view.type, before, mesh).dimensions()});
  value = AddCollectives(value, before, after, mesh, has_gradient, view.type);
  return Op("reshape", {value, LocalType(global, to, mesh).dimensions()});
}

Value Emitter::ForChunks(const std::vector<Value>& rows, int64_t size,
                         absl::FunctionRef<Value()> body) {
  std::vector<Value> read = rows;
  auto graph = Nested(read, [&] { return std::vector{body()}; });
  const Value result = Op("meshplan::for_chunks",
                          {ListOf(rows), ListOf(std::span(read).subspan(rows.size())), size});
  last().body = std::move(graph);
  return result;
}

Value Emitter::WithBackward(Value value, const std::vector<Value>& sources,
                            absl::FunctionRef<std::vector<Value>(Value gradient)> backward) {
  std::vector<Value> read = {value};  // Inside, it stands for its gradient.
  auto graph = Nested(read, [&] { return backward(value); });
  const Value result = Op("meshplan::with_backward", {ListOf({&value, 1}), ListOf(sources),
                                                      ListOf(std::span(read).subspan(1))});
  last().backward = std::move(graph);
  return result;
}

Value Emitter::WithTranspose(Value source, absl::FunctionRef<Value(Value)> function,
                             absl::FunctionRef<Value(Value)> transposed) {
  return WithBackward(function(Op("detach", {source})), {source},
                      [&](Value given) { return std::vector{transposed(given)}; });
}

std::vector<Value> Emitter::Once(std::string_view name, Value value,
                                 absl::FunctionRef<std::vector<Value>()> derive) {
  if (derived_ == nullptr) return derive();
  std::vector<Value>& found = (*derived_)[{name, value.id}];
  if (found.empty()) found = derive();
  return found;
}

std::vector<Value> Emitter::Compiled(std::vector<TensorType> types,
                                     absl::FunctionRef<std::vector<Value>()> body,
                                     bool has_gradient) {
  std::vector<Value> read, results;
  auto graph = Nested(read, body);
  OpRule rule{.outputs = std::move(types)};
  for (int index = 0; index < read.size(); ++index) {
    if (has_gradient) {
      rule.saved_operands.push_back(index);
    } else {
      read[index] = Op("detach", {read[index]});
    }
  }
  Op("meshplan::compiled", {ListOf(read)}, static_cast<int>(rule.outputs.size()));
  last().body = std::move(graph);
  last().rule = std::move(rule);
  for (ValueId output : last().outputs) results.push_back({output});
  return results;
}

std::pair<Value, Value> Emitter::LaterRounds(Value lengths, int64_t room,
                                             absl::FunctionRef<Value(Value places)> body) {
  std::vector<Value> read = {lengths};  // Inside, it stands for the places.
  auto graph = Nested(read, [&] { return std::vector{body(lengths)}; });
  const Value places =
      Op("meshplan::later_rounds", {lengths, ListOf(std::span(read).subspan(1)), room}, 2);
  last().body = std::move(graph);
  return {places, {places.id + 1}};
}

void Emitter::Copy(const Node& node, std::map<ValueId, ValueId>& made) {
  Node& copy = graph_.nodes.emplace_back(like_);
  std::tie(copy.op, copy.overload, copy.args, copy.autocast, copy.outputs, copy.backward) =
      std::tie(node.op, node.overload, node.args, node.autocast, node.outputs, node.backward);
  copy.name += copy.op.substr(copy.op.find('.'));
  copy.MapOperands([&](ValueId operand) { return made.at(operand); });
  for (ValueId& output : copy.outputs) {
    const ValueId before = std::exchange(output, graph_.AddValue(copy.name));
    made[before] = output;
  }
}

std::shared_ptr<const Graph> Emitter::Nested(std::vector<Value>& read,
                                             absl::FunctionRef<std::vector<Value>()> emit) {
  const size_t earlier_values = graph_.value_names.size();
  std::vector<Node> earlier_nodes = std::exchange(graph_.nodes, {});
  const std::vector<Value> results = emit();
  Graph nested{.has_input_types = false,
               .nodes = std::exchange(graph_.nodes, std::move(earlier_nodes))};
  graph_.value_names.resize(earlier_values);

  std::map<ValueId, ValueId> own;
  const auto define = [&](ValueId value) {
    return own[value] = nested.AddValue(absl::StrCat("value_", own.size()));
  };
  for (const Value value : read) nested.inputs.emplace_back().value = define(value.id);
  const auto look_up = [&](ValueId value) {
    if (own.contains(value)) return own.at(value);
    read.push_back({value});
    return nested.inputs.emplace_back().value = define(value);
  };
  for (Node& node : nested.nodes) {
    node.MapOperands(look_up);
    for (ValueId& output : node.outputs) output = define(output);
    node.name = nested.value_names[node.outputs.front()];
    node.module_path.clear();
  }
  for (const Value result : results) nested.outputs.push_back(look_up(result.id));
  return std::make_shared<const Graph>(std::move(nested));
}

Value Emitter::AddCollectives(Value value, Placement now, const Placement& to, const Mesh& mesh,
                              bool has_gradient, const TensorType& global) {
  for (const ConversionStep& step : Conversion(Placement(now), to, mesh, has_gradient)) {
    value = Exchange(value, step.collective);
    Collective& collective = *last().collective;
    if (global.sizes.empty()) continue;
    const Sizes before = LocalType(global, now, mesh).sizes;
    now[collective.axes.front()] = step.after;
    const Sizes after = LocalType(global, now, mesh).sizes;
    for (int dim = 0; dim < global.rank(); ++dim) {
      if (before[dim].varies() && before[dim] != after[dim]) {
        collective.uneven.push_back({dim, before[dim], after[dim]});
      }
    }
  }
  return value;
}

}  // namespace meshplan

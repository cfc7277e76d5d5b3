#include "core/sharding/emitter.h"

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

Value Emitter::AddCollectives(Value value, Placement now, const Placement& to, const Mesh& mesh,
                              bool has_gradient, const TensorType& global) {
  for (const ConversionStep& step : Conversion(Placement(now), to, mesh, has_gradient)) {
    value = Op("meshplan::collective", {{"self", value}});
    Collective& collective = last().collective.emplace(step.collective);
    if (global.sizes.empty()) continue;
    const Sizes before = LocalType(global, now, mesh).sizes;
    now[collective.axis] = step.after;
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

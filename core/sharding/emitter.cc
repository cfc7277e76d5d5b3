#include "core/sharding/emitter.h"

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "core/sharding/conversion.h"

namespace meshplan {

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

Value Emitter::Convert(Value value, const Placement& from, const Placement& to, const Mesh& mesh,
                       bool has_gradient) {
  for (const ConversionStep& step : Conversion(from, to, mesh, has_gradient)) {
    value = Op("meshplan::collective", {{"self", value}});
    last().collective = step.collective;
  }
  return value;
}

}  // namespace meshplan

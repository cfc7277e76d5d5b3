#include "core/graph/graph.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "core/base/status.h"

namespace meshplan {
namespace {

// Calls `visit` with a reference, const if `args` is, to the id of each value in `args`.
template <typename Arguments, typename Visit>
void VisitValues(Arguments& args, const Visit& visit) {
  for (auto& arg : args) {
    if (auto* value = std::get_if<Argument::Value>(&arg.data)) visit(value->id);
    if (auto* list = std::get_if<Argument::List>(&arg.data)) VisitValues(*list, visit);
  }
}

}  // namespace

std::vector<ValueId> Node::Operands() const {
  std::vector<ValueId> operands;
  operands.reserve(3);  // Enough for most.
  VisitValues(args, [&](ValueId id) { operands.push_back(id); });
  return operands;
}

void Node::MapOperands(absl::FunctionRef<ValueId(ValueId)> replace) {
  VisitValues(args, [&](ValueId& id) { id = replace(id); });
}

const Argument* Node::Find(std::string_view argument) const {
  const auto found = std::ranges::find(args, argument, &Argument::name);
  return found == args.end() ? nullptr : &*found;
}

Argument* Node::Find(std::string_view argument) {
  return const_cast<Argument*>(std::as_const(*this).Find(argument));
}

std::string Mention(const Node& node) {
  const std::string op = absl::StrCat(node.op, node.overload.empty() ? "" : ".", node.overload);
  const std::string module =
      node.module_path.empty() ? "" : " of module " + Quoted(node.module_path);
  return absl::StrCat("node ", Quoted(node.name), " (", Quoted(op), ")", module);
}

bool UpdatesStatistics(const Node& bound) {
  const Argument* mean = bound.Find("running_mean");
  if (mean == nullptr || !std::holds_alternative<Argument::Value>(mean->data)) return false;
  return std::ranges::any_of(bound.args, [](const Argument& arg) {
    return arg == Argument{true, "training"} || arg == Argument{true, "use_input_stats"};
  });
}

ValueId Graph::AddValue(std::string name) {
  value_names.push_back(std::move(name));
  return static_cast<ValueId>(value_names.size()) - 1;
}

}  // namespace meshplan

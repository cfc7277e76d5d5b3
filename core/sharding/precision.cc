#include "core/sharding/precision.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "core/graph/partition.h"
#include "core/sharding/emitter.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

bool IsReal(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kBFloat16 || dtype == DType::kFloat16;
}

class Retyper {
 public:
  Retyper(const Graph& graph, const Trace& trace, DType compute)
      : trace_(trace), compute_(compute), searched_(SearchedValues(graph)), graph_(graph) {
    for (const ValueTrace& value : trace.values) dtypes_.push_back(value.type.dtype);
  }

  Graph Run() && {
    for (Input& input : graph_.inputs) {
      if (!searched_[input.value] || !IsReal(input.type.dtype)) continue;
      dtypes_[input.value] = input.type.dtype = compute_;
      parameters_.insert(input.value);
    }
    std::vector<Node> nodes = std::exchange(graph_.nodes, {});
    for (NodeId id = 0; id < nodes.size(); ++id) {
      Node& node = nodes[id];
      if (absl::c_any_of(node.outputs, [&](ValueId output) { return searched_[output]; })) {
        node.args = trace_.nodes[id].args;
        Retype(node, trace_.nodes[id]);
      }
      graph_.nodes.push_back(std::move(node));
    }
    return std::move(graph_);
  }

 private:
  DType Captured(ValueId value) const { return trace_.values[value].type.dtype; }
  double Largest() const { return compute_ == DType::kFloat16 ? 65504 : 0x1.FEp127; }

  void Retype(Node& node, const NodeTrace& facts) {
    std::vector<ValueId> operands = node.Operands();
    const ValueId first = operands.front();
    if (node.op == "aten.type_as" || (node.op == "aten.to" && node.overload == "other")) {
      dtypes_[node.outputs.front()] = dtypes_[operands.back()];
      return;
    }
    std::erase_if(operands, [&](ValueId operand) { return !IsReal(Captured(operand)); });
    if (operands.empty()) return;
    DType dtype = WorkingDType(node, facts, operands);
    const bool has_statistics = Call{node}.Has("running_mean");
    node.MapOperands([&](ValueId operand) {
      // PyTorch promotes what is searched, without a copy.
      if (!IsReal(Captured(operand)) || (facts.is_pointwise && searched_[operand])) return operand;
      if (!has_statistics) return Cast(operand, dtype, node);
      return operand == first ? operand : Cast(operand, Captured(operand), node);
    });

    Argument* stated = node.Find("dtype");
    if (auto* target = stated != nullptr ? std::get_if<DType>(&stated->data) : nullptr) {
      if (node.op == "aten.to") *target = CastTarget(node, first, *target);
      dtype = *target;
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!IsReal(Captured(node.outputs[i]))) continue;
      dtypes_[node.outputs[i]] = dtype;
      if (node.is_custom()) node.rule->outputs[i].dtype = dtype;
    }
    for (Argument& arg : node.args) {  // Such as the lowest float32, to mask scores.
      auto* number = std::get_if<double>(&arg.data);
      if (number != nullptr && dtype == compute_ && std::isfinite(*number)) {
        *number = std::clamp(*number, -Largest(), Largest());
      }
    }
  }

  // What a call of `to` that was captured with the dtype `stated` is taken to mean.
  DType CastTarget(const Node& node, ValueId operand, DType stated) {
    const ValueId result = node.outputs.front();
    const bool was_no_cast = stated == Captured(operand), is_widened = widened_.contains(operand);
    // `x.to(device)` is captured so, with the dtype that `x` had.
    if (node.overload == "dtype_layout" && was_no_cast) {
      if (is_widened) widened_.emplace(result, ValueId{widened_.at(operand)});
      return dtypes_[operand];
    }
    widened_[result] = operand;
    const bool is_wide = stated == DType::kFloat32 && dtypes_[operand] == DType::kFloat32;
    return was_no_cast && is_wide && !is_widened ? compute_ : stated;
  }

  DType WorkingDType(const Node& node, const NodeTrace& facts,
                     const std::vector<ValueId>& operands) const {
    static const auto& losses = *new RuleTable(LossRules());
    if (losses.contains(node.op)) return Captured(node.outputs.front());
    if (facts.forward.is_costly()) return compute_;
    if (Call{node}.Has("running_mean")) return dtypes_[operands.front()];
    // The widest searched operand decides. A scalar counts only among scalars, as in PyTorch.
    const auto say = [&](ValueId value) {
      return std::tuple(trace_.values[value].type.rank() > 0, searched_[value],
                        dtypes_[value].bytes());
    };
    return dtypes_[std::ranges::max(operands, {}, say)];
  }

  ValueId Cast(ValueId value, DType dtype, const Node& reader) {
    if (dtypes_[value] == dtype) return value;
    if (const auto source = widened_.find(value);
        source != widened_.end() && dtypes_[source->second] == dtype) {
      return source->second;
    }
    // Each reader casts a parameter itself, so that no cast lives from one segment to another.
    const auto key = std::pair(value, dtype.name());
    const bool is_shared = !parameters_.contains(value);
    if (is_shared && casts_.contains(key)) return casts_.at(key);
    Emitter emitter(graph_, reader);
    Value result = {value};
    // A mask's lowest number must not round to infinity, or a row without keys would give NaN.
    if (!searched_[value] && dtype == compute_ &&
        (reader.op == "aten.add" || reader.op == "aten.scaled_dot_product_attention")) {
      result = emitter.Op("clamp_min", {result, -Largest()});
    }
    result = emitter.Op("to.dtype", {result, dtype});
    emitter.last().no_grad = false;  // Another reader may need the gradient.
    return casts_[key] = result.id;
  }

  const Trace& trace_;
  const DType compute_;
  const std::vector<bool> searched_;
  Graph graph_;
  std::vector<DType> dtypes_;                      // By ValueId of the captured graph.
  absl::flat_hash_map<ValueId, ValueId> widened_;  // From a cast's result to its operand.
  absl::flat_hash_set<ValueId> parameters_;
  std::map<std::pair<ValueId, std::string_view>, ValueId> casts_;
};

}  // namespace

std::optional<Graph> Retyped(const Graph& graph, const Trace& trace, DType compute) {
  const auto differs = [&](const Input& input) {
    return input.kind == InputKind::kParameter && IsReal(input.type.dtype) &&
           input.type.dtype != compute;
  };
  if (absl::c_none_of(graph.inputs, differs)) return std::nullopt;
  return Retyper(graph, trace, compute).Run();
}

}  // namespace meshplan

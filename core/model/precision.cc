#include "core/model/precision.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "core/model/backward.h"
#include "core/model/partition.h"
#include "core/sharding/emitter.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

// What autocast runs in float32 on CUDA, besides losses, Fourier transforms and linear algebra.
constexpr std::string_view kWideOps[] = {
    "_weight_norm", "acos",          "asin",       "cdist",    "cosh",  "cosine_similarity",
    "cumprod",      "cumsum",        "dist",       "erfinv",   "exp",   "expm1",
    "group_norm",   "instance_norm", "layer_norm", "log",      "log10", "log1p",
    "log2",         "log_softmax",   "logsumexp",  "norm",     "pdist", "pow",
    "prod",         "reciprocal",    "renorm",     "rms_norm", "rsqrt", "sinh",
    "softmax",      "softplus",      "square",     "stft",     "sum",   "tan"};
// They take operands of several dtypes, so a cast would only be a copy more.
constexpr std::string_view kPromotingOps[] = {"add", "div", "mul", "sub", "where"};

bool IsHalf(DType dtype) { return dtype == DType::kBFloat16 || dtype == DType::kFloat16; }
bool IsReal(DType dtype) { return dtype == DType::kFloat32 || IsHalf(dtype); }

bool StaysWide(const Node& node) {
  static const auto& losses = *new RuleTable(LossRules());
  const std::string_view name = absl::StripPrefix(node.op, "aten.");
  return absl::c_linear_search(kWideOps, name) || name.starts_with("fft_") ||
         name.starts_with("linalg_") || losses.contains(node.op);
}

// Which dtype each part of a model is computed in.
struct Policy {
  DType compute;
  bool narrows_products = true;

  DType Renamed(DType captured) const { return IsHalf(captured) ? compute : captured; }
  bool Narrows(const Node& node, const NodeTrace& facts) const {
    return narrows_products && facts.forward.is_costly() && !node.keeps_dtype && !node.is_custom();
  }
  double Largest() const { return compute == DType::kFloat16 ? 65504 : 0x1.FEp127; }
};

// By ValueId, whether some narrow product reads it and nothing else does, also through views.
std::vector<bool> ReadOnlyNarrow(const Graph& graph, const Trace& trace, const Policy& policy) {
  std::vector<bool> is_narrow(graph.value_names.size()), is_wide = is_narrow;
  for (ValueId output : graph.outputs) is_wide[output] = true;
  for (NodeId id = static_cast<NodeId>(graph.nodes.size()) - 1; id >= 0; --id) {
    const Node& node = graph.nodes[id];
    const bool is_view = trace.nodes[id].forward.kernels.empty() && !node.backward;
    bool narrow = policy.Narrows(node, trace.nodes[id]), wide = !narrow;
    if (is_view || node.op == "aten.cat") {
      narrow = absl::c_any_of(node.outputs, [&](ValueId value) { return is_narrow[value]; });
      wide = absl::c_any_of(node.outputs, [&](ValueId value) { return is_wide[value]; });
    }
    for (ValueId operand : node.Operands()) {
      is_narrow[operand] = is_narrow[operand] || narrow;
      is_wide[operand] = is_wide[operand] || wide;
    }
  }
  for (ValueId value = 0; value < is_narrow.size(); ++value) {
    is_narrow[value] = is_narrow[value] && !is_wide[value];
  }
  return is_narrow;
}

class Retyper {
 public:
  // `graph` already has the new types of its inputs, and `trace` the old ones.
  Retyper(Graph graph, const Trace& trace, std::vector<bool> searched, const Policy& policy,
          Runner& runner)
      : graph_(std::move(graph)),
        trace_(trace),
        searched_(std::move(searched)),
        policy_(policy),
        runner_(runner) {
    for (const ValueTrace& value : trace.values) dtypes_.push_back(value.type.dtype);
    for (const Input& input : graph_.inputs) {
      dtypes_[input.value] = input.type.dtype;
      if (input.kind == InputKind::kParameter) parameters_.insert(input.value);
    }
  }

  absl::StatusOr<Graph> Run() && {
    std::vector<Node> nodes = std::exchange(graph_.nodes, {});
    for (NodeId id = 0; id < nodes.size(); ++id) {
      Node& node = nodes[id];
      if (absl::c_any_of(node.outputs, [&](ValueId output) { return searched_[output]; })) {
        node.args = trace_.nodes[id].args;
        if (node.backward) {
          RETURN_IF_ERROR(RetypeBackward(node));
        } else {
          Retype(node, trace_.nodes[id]);
        }
      }
      graph_.nodes.push_back(std::move(node));
    }
    return std::move(graph_);
  }

 private:
  DType Captured(ValueId value) const { return trace_.values[value].type.dtype; }

  absl::Status RetypeBackward(Node& node) {
    Graph backward = TypedBackward(node, trace_);
    ASSIGN_OR_RETURN(const Trace trace, runner_.TraceGraph(backward));
    const std::vector<ValueId> operands = node.Operands();
    for (size_t i = 0; i < backward.inputs.size(); ++i) {
      const bool is_gradient = i < node.outputs.size();
      backward.inputs[i].type.dtype =
          dtypes_[operands[is_gradient ? i : i + backward.outputs.size()]];
      if (is_gradient) dtypes_[node.outputs[i]] = dtypes_[operands[i]];
    }
    std::vector<bool> all(backward.value_names.size(), true);
    ASSIGN_OR_RETURN(backward,
                     Retyper(std::move(backward), trace, std::move(all), policy_, runner_).Run());
    node.backward = std::make_shared<const Graph>(std::move(backward));
    return absl::OkStatus();
  }

  void Retype(Node& node, const NodeTrace& facts) {
    std::vector<ValueId> operands = node.Operands();
    if (node.op == "aten.type_as" || (node.op == "aten.to" && node.overload == "other")) {
      dtypes_[node.outputs.front()] = dtypes_[operands.back()];
      return;
    }
    std::erase_if(operands, [&](ValueId operand) { return !IsReal(Captured(operand)); });
    DType dtype = WorkingDType(node, facts, operands);
    const bool is_cast = node.op == "aten.to" || node.op == "aten._to_copy";
    if (!is_cast) CastOperands(node, dtype);
    node.autocast.reset();  // Its casts are now explicit.

    Argument* stated = node.Find("dtype");
    if (auto* target = stated != nullptr ? std::get_if<DType>(&stated->data) : nullptr) {
      // `x.to(device)` is captured so, with the dtype that `x` had.
      const bool only_moves = node.overload == "dtype_layout" && !operands.empty() &&
                              *target == Captured(operands.front());
      dtype = *target = only_moves ? dtype : policy_.Renamed(*target);
    }
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const ValueId output = node.outputs[i];
      if (!IsReal(Captured(output))) continue;
      dtypes_[output] = node.is_custom() ? policy_.Renamed(Captured(output)) : dtype;
      if (node.is_custom()) node.rule->outputs[i].dtype = dtypes_[output];
      if (is_cast && !operands.empty()) cast_from_[output] = operands.front();
    }
    for (Argument& arg : node.args) {  // Such as the lowest float32, to mask scores.
      auto* number = std::get_if<double>(&arg.data);
      if (number != nullptr && IsHalf(dtype) && std::isfinite(*number)) {
        *number = std::clamp(*number, -policy_.Largest(), policy_.Largest());
      }
    }
  }

  // `operands` are the real ones.
  DType WorkingDType(const Node& node, const NodeTrace& facts,
                     const std::vector<ValueId>& operands) const {
    const DType captured = Captured(node.outputs.front());
    if (operands.empty()) return captured;
    if (policy_.Narrows(node, facts)) return policy_.compute;
    const bool is_chosen = facts.forward.is_costly() || StaysWide(node) || node.keeps_dtype;
    if (is_chosen && IsReal(captured)) return policy_.Renamed(captured);
    if (Call{node}.Has("running_mean")) {  // Only float32 statistics go with any input.
      const DType statistics = Captured(Call{node}.Tensor("running_mean").id);
      return IsHalf(statistics) ? statistics : dtypes_[operands.front()];
    }
    // A scalar counts only among scalars, as in PyTorch.
    const auto say = [&](ValueId value) {
      return std::tuple(trace_.values[value].type.rank() > 0, dtypes_[value].bytes());
    };
    return policy_.Renamed(dtypes_[std::ranges::max(operands, {}, say)]);
  }

  void CastOperands(Node& node, DType dtype) {
    const Call call{node};
    const bool promotes = absl::c_linear_search(kPromotingOps, absl::StripPrefix(node.op, "aten."));
    const bool has_statistics = call.Has("running_mean");
    const ValueId gates =
        call.Has("gates") ? call.Tensor("gates").id : -1;  // They scale the result.
    int position = 0;
    node.MapOperands([&](ValueId operand) {
      const bool is_first = position++ == 0;
      if (!IsReal(Captured(operand))) return operand;
      if (node.is_custom()) return Cast(operand, policy_.Renamed(Captured(operand)), node);
      if (has_statistics && !is_first) return Cast(operand, Captured(operand), node);
      const bool may_differ = (promotes && !node.keeps_dtype) || operand == gates;
      return Cast(operand, may_differ ? policy_.Renamed(dtypes_[operand]) : dtype, node);
    });
  }

  ValueId Cast(ValueId value, DType dtype, const Node& reader) {
    if (dtypes_[value] == dtype) return value;
    if (const auto source = cast_from_.find(value);
        source != cast_from_.end() && dtypes_[source->second] == dtype &&
        dtypes_[value] == DType::kFloat32 &&
        trace_.values[source->second].requires_grad == trace_.values[value].requires_grad) {
      return source->second;
    }
    // Each reader casts a parameter itself, so that no cast lives from one segment to another.
    const auto key = std::pair(value, dtype.name());
    if (!parameters_.contains(value) && casts_.contains(key)) return casts_.at(key);
    Emitter emitter(graph_, reader);
    Value result = {value};
    // A mask's lowest number must not round to infinity, or a row without keys would give NaN.
    if (Call{reader}.Has("attn_mask") && Call{reader}.Tensor("attn_mask").id == value) {
      result = emitter.Op("clamp_min", {result, -policy_.Largest()});
    }
    result = emitter.Op("to.dtype", {result, dtype});
    emitter.last().no_grad = false;  // Another reader may need the gradient.
    return casts_[key] = result.id;
  }

  Graph graph_;
  const Trace& trace_;
  const std::vector<bool> searched_;
  const Policy policy_;
  Runner& runner_;
  std::vector<DType> dtypes_;                        // By ValueId of the captured graph.
  absl::flat_hash_map<ValueId, ValueId> cast_from_;  // From a cast's result to its operand.
  absl::flat_hash_set<ValueId> parameters_;
  std::map<std::pair<ValueId, std::string_view>, ValueId> casts_;
};

}  // namespace

absl::StatusOr<std::optional<Graph>> Retyped(const Graph& graph, const Trace& trace, DType compute,
                                             const DTypesByName& given, Runner& runner) {
  const auto is_trained_in_half = [](const Input& input) {
    return input.kind == InputKind::kParameter && input.requires_grad && IsHalf(input.type.dtype);
  };
  const Policy policy{compute, absl::c_none_of(graph.inputs, is_trained_in_half)};
  const std::vector<bool> is_narrow = ReadOnlyNarrow(graph, trace, policy);
  Graph retyped = graph;
  bool is_as_captured = true;
  for (Input& input : retyped.inputs) {
    DType& dtype = input.type.dtype;
    if (input.kind != InputKind::kParameter || !IsReal(dtype)) continue;
    is_as_captured &= dtype == compute || (dtype == DType::kFloat32 && !policy.narrows_products);
    const auto known = given.find(graph.value_names[input.value]);
    dtype = known != given.end()     ? known->second
            : is_narrow[input.value] ? compute
                                     : policy.Renamed(dtype);
  }
  if (is_as_captured) return std::nullopt;
  return Retyper(std::move(retyped), trace, SearchedValues(graph), policy, runner).Run();
}

void ChooseStoredDTypes(DType master, const DTypesByName& least, Graph& graph) {
  for (Input& input : graph.inputs) {
    if (input.kind != InputKind::kParameter || !IsReal(input.type.dtype)) continue;
    DType stored = input.type.dtype;
    const auto widen = [&](DType other) {
      if (other.bytes() >= stored.bytes()) stored = other;
    };
    if (input.requires_grad) widen(master);
    const auto known = least.find(graph.value_names[input.value]);
    if (known != least.end()) widen(known->second);
    input.stored_dtype = stored;
  }
}

}  // namespace meshplan

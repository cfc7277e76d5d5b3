#include "core/model/fusion/expert_layer.h"

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "core/sharding/rule.h"

namespace meshplan {
namespace {

// How a node takes half of its operand's columns, or nothing if it does something else.
std::string_view GatingOf(const Node& node, const Dataflow& flow) {
  if (node.op != "aten.chunk" && node.op != "aten.slice") return "";
  const Call call{node};
  if (call.Int("dim") != -1 && call.Int("dim") != 1) return "";
  if (2 * flow.type(node.outputs.front()).shape[1] != flow.type(node.Operands().front()).shape[1])
    return "";
  return node.op == "aten.chunk" ? "halves" : call.Int("step") == 2 ? "pairs" : "";
}

}  // namespace

std::optional<Activation> Activation::Find(ValueId result, const Dataflow& flow, bool no_grad,
                                           absl::FunctionRef<bool(ValueId)> is_product) {
  Activation found{.result = result};
  std::set<std::string_view> gatings;
  for (std::vector open = {result}; !open.empty();) {
    const ValueId value = open.back();
    open.pop_back();
    const Node* node = flow.Maker(value);
    if (!node || node->no_grad != no_grad || flow.type(value).rank() != 2) return std::nullopt;
    if (is_product(value)) {
      if (std::ranges::count(found.products, value) == 0) found.products.push_back(value);
    } else if (found.nodes.insert(node).second) {
      if (!flow.IsPointwise(*node) && node->op != "aten.to") gatings.insert(GatingOf(*node, flow));
      const std::vector<ValueId> operands = node->Operands();
      if (operands.empty() || gatings.contains("")) return std::nullopt;
      open.insert(open.end(), operands.begin(), operands.end());
    }
  }
  if (found.products.size() > 1) gatings.insert("apart");
  if (found.products.size() > 2 || gatings.size() > 1) return std::nullopt;
  if (flow.type(found.products.front()).shape != flow.type(found.products.back()).shape)
    return std::nullopt;
  if (!gatings.empty()) found.gating = *gatings.begin();
  return found;
}

Value ExpertLayer::Emit(DType dtype, const Dataflow& flow, Emitter& e) const {
  std::vector<Value> own = {firsts.front(), second};
  own.insert(own.end(), firsts.begin() + 1, firsts.end());
  for (const std::optional<Value>& bias : {first_bias, second_bias}) {
    if (bias) own.push_back(*bias);
  }
  std::vector<Value> operands = {input, experts, gates};
  operands.insert(operands.end(), own.begin(), own.end());
  auto body = e.Nested(operands, [&] {
    const Value chosen = e.Op("sort", {e.Op("flatten.using_ints", {experts})}, 2);
    const Value order = {chosen.id + 1};
    const auto sorted = [&](Value each) { return e.Op("index_select", {each, 0, chosen}); };
    const auto by_expert = [&](Value each) {
      return e.Op("meshplan::rows_by_expert", {each, order, experts});
    };
    const auto by_token = [&](Value each) {
      return e.Op("meshplan::sum_by_token", {each, order, experts});
    };
    const Value each_gate = e.Op("index_select", {e.Op("flatten.using_ints", {gates}), 0, order});
    const DType narrow = flow.type(second.id).dtype;
    const Value column = e.Op("unsqueeze", {e.Op("to.dtype", {each_gate, narrow}), 1});
    // Autograd's own backward of a selection would clear a tensor and add to it, row by row.
    Value rows = e.WithTranspose(input, by_expert, by_token);
    if (gates_input) rows = e.Op("mul.Tensor", {rows, column});
    std::map<ValueId, ValueId> made;
    for (size_t i = 0; i < firsts.size(); ++i) {
      Value product = e.Op("meshplan::grouped_linear", {rows, firsts[i], chosen});
      if (first_bias) product = e.Op("add.Tensor", {product, sorted(*first_bias)});
      made[activation.products[i]] = product.id;
    }
    for (const Node* node : activation.nodes) e.Copy(*node, made);
    rows = {made.at(activation.result)};
    if (!gates_input) rows = e.Op("mul.Tensor", {rows, column});
    rows = e.Op("meshplan::grouped_linear", {e.Op("to.dtype", {rows, narrow}), second, chosen});
    if (second_bias) {
      rows = gates_bias ? e.Op("addcmul", {rows, sorted(*second_bias), column})
                        : e.Op("add.Tensor", {rows, sorted(*second_bias)});
    }
    rows = e.WithTranspose(rows, by_token, by_expert);
    return std::vector{e.Op("to.dtype", {rows, dtype})};
  });
  const Value result = e.Op(
      "meshplan::routed_experts",
      {input, experts, gates, ListOf(own), std::string(activation.gating), first_bias.has_value(),
       /*gates_result=*/!gates_input && (gates_bias || !second_bias)});
  e.last().body = std::move(body);
  return result;
}

}  // namespace meshplan

#include "core/model/fusion/experts.h"

#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "core/sharding/emitter.h"
#include "core/sharding/rule.h"

namespace meshplan {
namespace {

constexpr std::string_view kRoutedLinearOp = "meshplan.routed_linear";

struct RoutedProduct {
  const Node* node = nullptr;
  std::optional<Value> bias;
};

class ExpertsFinder {
 public:
  explicit ExpertsFinder(const Dataflow& flow) : flow_(flow) {}

  bool Find(const Node& last) {
    if (last.op == kRoutedLinearOp && Call{last}.Has("gates")) {
      second_ = {&last};
      gates_ = Call{last}.Tensor("gates");
    } else if (!FindWeightedSum(last)) {
      return false;
    }
    const Node* unflatten = Before(second_.node->Operands().front(), "aten.unflatten");
    if (!unflatten || Call{*unflatten}.Int("dim") != 0) return false;
    inner_ = unflatten->Operands().front();
    if (!FindActivation(inner_) || !rows_) return false;
    first_ = ProductOf(flow_.Maker(*rows_)->Operands().front());
    if (!first_.node || flow_.type(first_.node->Operands().front()).rank() != 2) return false;
    const auto is_alike = [&](const Node* node) { return node->no_grad == last.no_grad; };
    return Call{*first_.node}.Tensor("experts") == Call{*second_.node}.Tensor("experts") &&
           is_alike(first_.node) && std::ranges::all_of(activation_, is_alike);
  }

  void Emit(const Node& last, Graph& graph) const {
    Emitter e(graph, last);
    const Call first{*first_.node}, second{*second_.node};
    const Value input = first.Tensor("input"), experts = first.Tensor("experts");
    std::vector<Value> own = {first.Tensor("weight"), second.Tensor("weight")};
    for (const std::optional<Value>& bias : {first_.bias, second_.bias}) {
      if (bias) own.push_back(*bias);
    }
    std::vector<Value> operands = {input, experts, gates_};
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
      const Value gates = e.Op("index_select", {e.Op("flatten.using_ints", {gates_}), 0, order});
      const DType dtype = flow_.type(own[1].id).dtype;
      const Value column = e.Op("unsqueeze", {e.Op("to.dtype", {gates, dtype}), 1});
      // Autograd's own backward of a selection would clear a tensor and add to it, row by row.
      Value rows = e.WithTranspose(input, by_expert, by_token);
      rows = e.Op("meshplan::grouped_linear", {rows, own[0], chosen});
      if (first_.bias) rows = e.Op("add.Tensor", {rows, sorted(*first_.bias)});
      rows = e.Op("to.dtype", {e.Op("mul.Tensor", {Activated(rows, e), column}), dtype});
      rows = e.Op("meshplan::grouped_linear", {rows, own[1], chosen});
      if (second_.bias) rows = e.Op("addcmul", {rows, sorted(*second_.bias), column});
      rows = e.WithTranspose(rows, by_token, by_expert);
      return std::vector{e.Op("to.dtype", {rows, flow_.type(last.outputs.front()).dtype})};
    });
    e.Op("meshplan::routed_experts",
         {input, experts, gates_, ListOf(own), std::string(gating_), first_.bias.has_value()});
    e.last().body = std::move(body);
    e.last().name = last.name;
    e.last().outputs = last.outputs;
    e.last().shapes = last.shapes;
  }

 private:
  // The node that makes a value but for casts, if it is of this op.
  const Node* Before(ValueId value, std::string_view op) const {
    const Node* node = flow_.Maker(value);
    while (node && node->op == "aten.to") node = flow_.Maker(node->Operands().front());
    return node && node->op == op ? node : nullptr;
  }

  // Without gates.
  RoutedProduct ProductOf(ValueId value) const {
    RoutedProduct product;
    const Node *add = Before(value, "aten.add"), *lookup = nullptr;
    if (add && add->Operands().size() == 2 && Call{*add}.Real("alpha") == 1) {
      lookup = Before(add->Operands()[1], "aten.index");
      if (!lookup) return {};
      value = add->Operands()[0];
      product.bias = Value{lookup->Operands().front()};
    }
    product.node = Before(value, kRoutedLinearOp);
    if (!product.node || Call{*product.node}.Has("gates")) return {};
    if (!lookup) return product;
    const Shape& weight = flow_.type(Call{*product.node}.Tensor("weight").id).shape;
    const bool is_bias =
        lookup->Operands() ==
            std::vector{product.bias->id, Call{*product.node}.Tensor("experts").id} &&
        flow_.type(product.bias->id).shape == Shape{weight[0], weight[2]} &&
        std::get<Argument::List>(lookup->args[1].data).size() == 1;
    return is_bias ? product : RoutedProduct();
  }

  // `(product * gates.unsqueeze(-1)).sum(1)`
  bool FindWeightedSum(const Node& last) {
    if (last.op != "aten.sum" || Call{last}.Ints("dim") != Shape{1} || Call{last}.Bool("keepdim"))
      return false;
    const Node* weighted = Before(last.Operands().front(), "aten.mul");
    if (!weighted || weighted->Operands().size() != 2) return false;
    const Node* column = Before(weighted->Operands()[1], "aten.unsqueeze");
    second_ = ProductOf(weighted->Operands()[0]);
    if (!column || Call{*column}.Int("dim") != -1 || !second_.node) return false;
    gates_ = {column->Operands().front()};
    return flow_.type(gates_.id).shape ==
           flow_.type(Call{*second_.node}.Tensor("experts").id).shape;
  }

  // Collects the nodes between the products, none of which may state a size.
  bool FindActivation(ValueId value) {
    const Node* node = flow_.Maker(value);
    if (!node || flow_.type(value).rank() != 2) return false;
    const Call call{*node};
    if (node->op == "aten.flatten")
      return call.Int("end_dim") == 1 && rows_.emplace(rows_.value_or(value)) == value;
    if (!activation_.insert(node).second) return true;
    if (!flow_.IsPointwise(*node) && node->op != "aten.to") {
      const bool is_of_columns = call.Int("dim") == -1 || call.Int("dim") == 1;
      const std::string_view gating =
          node->op == "aten.chunk" && call.Int("chunks") == 2 ? "halves"
          : node->op == "aten.slice" && call.Int("step") == 2 &&
                  2 * flow_.type(value).shape[1] == flow_.type(node->Operands()[0]).shape[1]
              ? "pairs"
              : "";
      if (!is_of_columns || gating.empty() || (!gating_.empty() && gating != gating_)) return false;
      gating_ = gating;
    }
    return !node->Operands().empty() && std::ranges::all_of(node->Operands(), [&](ValueId operand) {
      return FindActivation(operand);
    });
  }

  Value Activated(Value rows, Emitter& e) const {
    std::map<ValueId, ValueId> made = {{*rows_, rows.id}};
    for (const Node* node : activation_) e.Copy(*node, made);
    return {made.at(inner_)};
  }

  const Dataflow& flow_;
  RoutedProduct first_, second_;
  Value gates_{};
  std::optional<ValueId> rows_;  // The first product's result, with a row for each choice.
  ValueId inner_ = 0;
  std::set<const Node*> activation_;  // In the graph's order.
  std::string_view gating_;  // How the activation pairs up its input's columns, if it does.
};

}  // namespace

bool AppendFusedExperts(const Node& last, const Dataflow& flow, Graph& graph) {
  ExpertsFinder finder(flow);
  if (last.rule || !finder.Find(last)) return false;
  finder.Emit(last, graph);
  return true;
}

}  // namespace meshplan

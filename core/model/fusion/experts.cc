#include "core/model/fusion/experts.h"

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "core/model/fusion/expert_layer.h"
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
    std::optional<Activation> activation =
        Activation::Find(unflatten->Operands().front(), flow_, last.no_grad, [&](ValueId value) {
          const Node& node = *flow_.Maker(value);
          return node.op == "aten.flatten" && Call{node}.Int("end_dim") == 1;
        });
    if (!activation || activation->products.size() != 1) return false;
    activation_ = *std::move(activation);
    first_ = ProductOf(flow_.Maker(activation_.products.front())->Operands().front());
    return first_.node && flow_.type(first_.node->Operands().front()).rank() == 2 &&
           first_.node->no_grad == last.no_grad &&
           Call{*first_.node}.Tensor("experts") == Call{*second_.node}.Tensor("experts");
  }

  void Emit(const Node& last, Graph& graph) const {
    Emitter e(graph, last);
    const Call first{*first_.node};
    const ExpertLayer layer{.input = first.Tensor("input"),
                            .experts = first.Tensor("experts"),
                            .gates = gates_,
                            .firsts = {first.Tensor("weight")},
                            .activation = activation_,
                            .second = Call{*second_.node}.Tensor("weight"),
                            .first_bias = first_.bias,
                            .second_bias = second_.bias};
    layer.Emit(flow_.type(last.outputs.front()).dtype, flow_, e);
    e.StandFor(last);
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

  const Dataflow& flow_;
  RoutedProduct first_, second_;
  Value gates_{};
  Activation activation_;
};

}  // namespace

bool AppendFusedExperts(const Node& last, const Dataflow& flow, Graph& graph) {
  ExpertsFinder finder(flow);
  if (last.rule || !finder.Find(last)) return false;
  finder.Emit(last, graph);
  return true;
}

}  // namespace meshplan

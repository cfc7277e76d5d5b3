#include "core/model/fusion/norm.h"

#include <optional>
#include <string_view>
#include <vector>

#include "core/sharding/emitter.h"
#include "core/sharding/rule.h"

namespace meshplan {
namespace {

struct Norm {
  ValueId input = 0;
  double epsilon = 0;
  std::optional<ValueId> weight;
};

bool IsCast(const Node* node) {
  return node != nullptr && (node->op == "aten.to" || node->op == "aten.type_as");
}

// The norm of which `root` is the reciprocal root of the mean square.
std::optional<Norm> NormOfRoot(ValueId root, const Dataflow& flow, bool no_grad) {
  ValueId value = root;
  const auto step = [&](std::string_view op) -> const Node* {
    const Node* node = flow.SoleProducer(value);
    if (!node || node->op != op || node->no_grad != no_grad || node->Operands().size() != 1)
      return nullptr;
    value = node->Operands().front();
    return node;
  };
  const Node* add = step("aten.rsqrt") ? step("aten.add") : nullptr;
  const Node* mean = add ? step("aten.mean") : nullptr;
  if (!mean || Call{*add}.Real("alpha") != 1 || add->Find("other")->size.varies()) return {};
  const Shape dims = Call{*mean}.Ints("dim");
  const bool is_of_last = dims == Shape{-1} || dims == Shape{flow.type(value).rank() - 1};
  const Node* power = step("aten.pow");
  const bool is_square =
      power ? Call{*power}.Real("exponent") == 2 : step("aten.square") != nullptr;
  if (!is_square || !is_of_last || !Call{*mean}.Bool("keepdim")) return {};
  if (flow.type(value).dtype != flow.type(root).dtype) return {};
  return Norm{value, Call{*add}.Real("other")};
}

// The norm that ends in a node. Its input has the type of that node's output.
std::optional<Norm> NormEndingIn(const Node& node, const Dataflow& flow) {
  const std::vector<ValueId> operands = node.Operands();
  const auto before = [&](ValueId value) -> std::optional<Norm> {
    const Node* producer = flow.SoleProducer(value);
    if (!producer || producer->no_grad != node.no_grad) return {};
    return NormEndingIn(*producer, flow);
  };
  const bool is_product = node.op == "aten.mul" && operands.size() == 2;
  if (!is_product && !IsCast(&node)) return {};
  const TensorType& result = flow.type(node.outputs.front());
  if (IsCast(&node)) {  // It undoes a widening, or does nothing.
    std::optional<Norm> norm = before(operands.front());
    if (!norm || flow.type(norm->input).dtype == result.dtype) return norm;
    const Node* widening = flow.Producer(norm->input);
    if (!IsCast(widening) || widening->no_grad != node.no_grad || norm->weight) return {};
    norm->input = widening->Operands().front();
    const bool was_widened = flow.type(operands.front()).dtype == DType::kFloat32;
    return was_widened && flow.type(norm->input).dtype == result.dtype ? norm : std::nullopt;
  }
  for (const int side : {0, 1}) {
    const ValueId own = operands[side], other = operands[1 - side];
    std::optional<Norm> norm = NormOfRoot(other, flow, node.no_grad);
    if (norm && norm->input == own) return norm;
    const TensorType& weight = flow.type(other);
    if (weight.rank() != 1 || result.rank() < 2 || weight.shape[0] != result.shape.back()) continue;
    norm = before(own);
    if (!norm || norm->weight || flow.type(own).shape != result.shape) continue;
    norm->weight = other;
    if (weight.dtype == result.dtype && flow.type(own).dtype == result.dtype) return norm;
  }
  return {};
}

}  // namespace

bool AppendFusedNorm(const Node& last, const Dataflow& flow, Graph& graph) {
  const std::optional<Norm> norm = last.rule ? std::nullopt : NormEndingIn(last, flow);
  if (!norm || flow.type(norm->input).rank() < 2) return false;
  const Size width = flow.type(norm->input).dimensions().back();
  if (width.varies()) return false;
  Emitter e(graph, last);
  const Arg weight = norm->weight ? Arg(Value{*norm->weight}) : Arg(Argument::None());
  e.Op("rms_norm", {Value{norm->input}, Shape{width.bound()}, weight, norm->epsilon});
  e.StandFor(last);
  return true;
}

}  // namespace meshplan

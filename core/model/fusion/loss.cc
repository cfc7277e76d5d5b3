#include "core/model/fusion/loss.h"

#include <cmath>
#include <optional>
#include <ranges>

#include "core/base/tuning.h"
#include "core/sharding/rules/rules.h"

namespace meshplan {
namespace {

// What lies between a linear layer and a loss.
struct Head {
  const Node* product = nullptr;
  std::vector<const Node*> selections;  // They pick or reshape the rows. The last comes first.
  double scale = 1;
  std::optional<double> cap;  // The scores are `cap * tanh(scale * logits)`.
  int class_dim = 1;          // Of the value that the walk has reached.
  bool lacks_softmax = false;
};

// Takes in one more node, on the way from the loss to the product. Returns whether it may be there.
bool Extend(Head& head, const Node& node, const Dataflow& flow) {
  const Sizes from = flow.type(node.Operands().front()).dimensions();
  const Sizes to = flow.type(node.outputs.front()).dimensions();
  const Call call{node, {from}};
  const int last = call.rank() - 1;
  if (last < 1) return false;
  if (from == to && (IsCopy(node) || node.op == "aten.slice")) return true;
  if (node.op == "aten.log_softmax") {
    return call.Dim("dim") == head.class_dim && std::exchange(head.lacks_softmax, false);
  }
  if (node.op == "aten.tanh") {
    if (head.lacks_softmax || head.cap) return false;
    head.cap = std::exchange(head.scale, 1);
    return true;
  }
  if (node.op == "aten.mul" || node.op == "aten.div") {
    const double number = call.Real("other");  // It is 0 for a tensor.
    head.scale *= node.op == "aten.mul" ? number : 1 / number;
    return !head.lacks_softmax && !call.Has("rounding_mode") && std::isnormal(head.scale) &&
           !node.Find("other")->size.varies();
  }
  if (head.class_dim != to.size() - 1) {  // Only the classes may move, from the end to there.
    Labels order = Iota(call.rank()), wanted = order;
    std::rotate(wanted.begin() + head.class_dim, wanted.end() - 1, wanted.end());
    if (node.op == "aten.transpose") std::swap(order[call.Dim("dim0")], order[call.Dim("dim1")]);
    for (int i = 0; node.op == "aten.permute" && i <= last; ++i) {
      order[i] = (call.Ints("dims")[i] + call.rank()) % call.rank();
    }
    head.class_dim = last;
    return from.size() == to.size() && order == wanted;
  }
  head.selections.push_back(&node);
  head.class_dim = last;
  if (node.op == "aten.slice" || node.op == "aten.narrow" || node.op == "aten.select") {
    return call.Dim("dim") != last;
  }
  if (node.op == "meshplan.select") return flow.type(node.Operands()[1]).rank() <= last;
  return IsReshape(node) && from.back() == to.back();
}

// Follows a loss's first operand back to its product. A float16 gradient needs its loss's scale
// from the start, so it is left alone.
std::optional<Head> FindHead(const Node& loss, Head head, const Dataflow& flow) {
  for (ValueId value = loss.Operands().front(); flow.SoleProducer(value) != nullptr;) {
    const Node& node = *flow.SoleProducer(value);
    const TensorType& type = flow.type(value);
    if (node.no_grad != loss.no_grad || type.rank() < 2 ||
        (type.dtype != DType::kFloat32 && type.dtype != DType::kBFloat16)) {
      break;
    }
    if (node.op == "aten.linear" || node.op == "aten.matmul") {
      head.product = &node;
      const bool has_matrix = flow.type(node.Operands()[1]).rank() == 2;
      if (has_matrix && !head.lacks_softmax && head.class_dim == type.rank() - 1) return head;
      break;
    }
    if (!Extend(head, node, flow)) break;
    value = node.Operands().front();
  }
  return std::nullopt;
}

// The head of a loss that picks one class for each row, if its logits are worth avoiding.
std::optional<Head> WideHead(const Node& loss, const Dataflow& flow) {
  const bool gathers = loss.op == "aten.gather";
  if (!gathers && loss.op != "aten.cross_entropy_loss" && loss.op != "aten.nll_loss_nd") return {};
  const std::vector<ValueId> operands = loss.Operands();
  const TensorType &scores = flow.type(operands[0]), &target = flow.type(operands[1]);
  if (loss.rule || scores.rank() < 2 || target.dtype != DType::kInt64) return {};
  const Call call{loss, {scores.dimensions()}};
  const int class_dim = gathers ? call.Dim("dim") : 1;
  Sizes picked = scores.dimensions();
  picked[class_dim] = 1;
  if (gathers ? class_dim != scores.rank() - 1 || target.dimensions() != picked
              : call.Int("reduction") == kMeanReduction ||
                    (call.Has("weight") && call.Real("label_smoothing") > 0)) {
    return {};
  }
  std::optional<Head> head = FindHead(
      loss, {.class_dim = class_dim, .lacks_softmax = loss.op != "aten.cross_entropy_loss"}, flow);
  if (!head) return {};
  const std::vector<ValueId> factors = head->product->Operands();
  const Size classes = scores.size(class_dim);
  const int64_t features = flow.type(factors[0]).shape.back();
  const bool is_wide = classes.bound() >= kTuning.min_classes_per_feature * features &&
                       scores.elements() >= kTuning.min_chunked_logits;
  const bool has_plain_bias =
      factors.size() == 2 || flow.type(factors[2]).shape == Shape{classes.bound()};
  return is_wide && has_plain_bias && !classes.varies() ? head : std::nullopt;
}

// The product's input, with the rows that the loss sees.
Value SelectedRows(const Head& head, const Dataflow& flow, Graph& graph) {
  Value rows = {head.product->Operands().front()};
  const Size features = flow.type(rows.id).dimensions().back();
  for (const Node* node : std::views::reverse(head.selections)) {
    Sizes shape = flow.type(node->outputs.front()).dimensions();
    shape.back() = features;
    Emitter e(graph, *node);
    rows = e.Op("reshape", {rows, shape}, shape);
    if (IsReshape(*node)) continue;
    Node& selection = e.last();
    selection.op = node->op;
    selection.overload = node->overload;
    selection.args.resize(1);
    selection.args.insert(selection.args.end(), node->args.begin() + 1, node->args.end());
  }
  return rows;
}

}  // namespace

bool AppendFusedLoss(const Node& loss, const Dataflow& flow, Graph& graph) {
  const std::optional<Head> head = WideHead(loss, flow);
  if (!head) return false;
  const Call call{loss};
  const std::vector<ValueId> operands = loss.Operands(), factors = head->product->Operands();
  Sizes rows = flow.type(operands[1]).dimensions();

  // Each row's loss is multiplied by its share: 0 if it is ignored, and else its class's weight.
  Emitter e(graph, loss);
  const bool gathers = loss.op == "aten.gather";
  Value target = {operands[1]}, shares;
  if (gathers) {
    rows.pop_back();
    target = e.Op("squeeze.dim", {target, -1}, rows);
    shares = e.Op("full_like", {target, -1, {"dtype", DType::kFloat32}});
  } else {
    shares = e.Op("ne.Scalar", {target, call.Int("ignore_index")});
    target = e.Op("mul.Tensor", {target, shares});
    if (call.Has("weight")) {
      shares = e.Op("mul.Tensor", {e.Op("take", {call.Tensor("weight"), target}), shares});
    }
    shares = e.Op("to.dtype", {shares, DType::kFloat32});
  }

  Value input = SelectedRows(*head, flow, graph);
  Emitter product(graph, *head->product);
  const DType narrow = flow.type(head->product->outputs.front()).dtype;
  const auto cast = [&](Value value, int factor) {  // As autocast did.
    return flow.type(factors[factor]).dtype == narrow ? value
                                                      : product.Op("to.dtype", {value, narrow});
  };
  input = cast(input, 0);
  Value weight = cast({factors[1]}, 1);
  if (head->product->op == "aten.matmul") weight = product.Op("t", {weight});
  const Arg none = Argument::None();
  const Arg bias = factors.size() > 2 ? cast({factors[2]}, 2) : none;
  const bool sums = call.Int("reduction") == kSumReduction;
  Value result =
      product.Op("meshplan::linear_cross_entropy",
                 {input, weight, target, shares, bias, head->scale,
                  head->cap ? Arg(*head->cap) : none, call.Real("label_smoothing"), sums},
                 sums ? Sizes() : rows);
  if (gathers) result = e.Op("unsqueeze", {result, -1}, flow.type(operands[1]).dimensions());
  if (flow.type(operands[0]).dtype != DType::kFloat32 && (gathers || !loss.autocast)) {
    e.Op("to.dtype", {result, flow.type(operands[0]).dtype});
  }
  e.StandFor(loss);
  return true;
}

}  // namespace meshplan

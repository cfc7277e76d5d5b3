#include "core/model/fusion/row_moves.h"

#include <variant>
#include <vector>

#include "core/sharding/rule.h"

namespace meshplan {
namespace {

// Whether a cast changes no index, and a floating-point number only by rounding.
bool KeepsValues(DType from, DType to) {
  if (from == to) return true;
  return from.is_differentiable() ? to.is_differentiable() : to.bytes() >= 4;
}

}  // namespace

const Node* RowMoves::Maker(ValueId value, std::string_view op) const {
  const Node* node = flow_.Maker(value);
  if (!node || (!op.empty() && node->op != op)) return nullptr;
  return node->no_grad == no_grad_ || !flow_.has_gradient(node->Operands()) ? node : nullptr;
}

ValueId RowMoves::Earliest(ValueId value, bool keeps_rows) const {
  const Node* node = Maker(value);
  if (!node || !(IsCopy(*node) || IsReshape(*node))) return value;
  const ValueId operand = node->Operands().front();
  const TensorType &from = flow_.type(operand), &to = flow_.type(value);
  if (from.rank() == 0 || to.rank() == 0 || !KeepsValues(from.dtype, to.dtype)) return value;
  if (IsReshape(*node) && from.dtype != to.dtype) return value;  // A view of the bits.
  return keeps_rows && from.shape.back() != to.shape.back() ? value : Earliest(operand, keeps_rows);
}

// The vector that names the rows of the first operand.
std::optional<ValueId> RowMoves::IndexOf(const Node& node) const {
  const std::vector<ValueId> operands = node.Operands();
  if (operands.size() < 2) return std::nullopt;
  const TensorType &table = flow_.type(operands[0]), &index = flow_.type(operands[1]);
  const Argument* list = node.Find("indices");
  const bool is_of_rows =
      list ? std::get<Argument::List>(list->data).size() == 1 : Call{node}.Int("dim") == 0;
  if (!is_of_rows || table.rank() < 1 || table.rank() > 2) return std::nullopt;
  if (index.rank() == 1) return Elements(operands[1]);
  // `gather` and `scatter` name each element, so they take a column that is expanded.
  const Node* expand = Maker(operands[1], "aten.expand");
  if (list || !expand || index.rank() != 2 || index.shape.back() != table.shape.back())
    return std::nullopt;
  const ValueId column = expand->Operands().front();
  if (flow_.type(column).shape != Shape{index.shape.front(), 1}) return std::nullopt;
  return Elements(column);
}

std::optional<RowMoves::Read> RowMoves::ReadOf(ValueId value) const {
  const Node* node = Maker(value);
  if (!node ||
      !(node->op == "aten.index" || node->op == "aten.index_select" || node->op == "aten.gather"))
    return std::nullopt;
  const std::optional<ValueId> index = IndexOf(*node);
  if (!index) return std::nullopt;
  return Read{node->Operands().front(), *index};
}

std::optional<RowMoves::Write> RowMoves::WriteOf(ValueId value) const {
  const Node* node = Maker(value);
  if (!node || node->Operands().size() != 3) return std::nullopt;
  const Call call{*node};
  const bool adds = node->op == "aten.scatter_add" ||
                    (node->op == "aten.index_add" && call.Real("alpha") == 1) ||
                    (node->op == "aten.index_put" && call.Bool("accumulate"));
  if (!adds && node->op != "aten.index_put" && node->op != "aten.index_copy" &&
      !(node->op == "aten.scatter" && node->overload == "src"))
    return std::nullopt;
  const std::optional<ValueId> index = IndexOf(*node);
  if (!index) return std::nullopt;
  const ValueId source = node->Operands().back();
  Shape rows = flow_.type(value).shape;
  rows.front() = flow_.type(node->Operands()[1]).shape.front();
  if (flow_.type(source).shape != rows) return std::nullopt;
  return Write{node->Operands().front(), *index, source, adds};
}

std::optional<ValueId> RowMoves::Repeated(ValueId value, int64_t times) const {
  Shape once = flow_.type(value).shape;
  once.front() /= times;
  if (const Node* repeat = Maker(Elements(value), "aten.repeat_interleave")) {
    const Call call{*repeat};
    const ValueId source = repeat->Operands().front();
    const bool is_of_rows = call.Has("dim") ? call.Int("dim") == 0 : once.size() == 1;
    if (repeat->overload == "self_int" && is_of_rows && flow_.type(source).shape == once)
      return source;
  } else if (const Node* expand = Maker(Elements(value), "aten.expand")) {
    const ValueId source = expand->Operands().front();
    Shape spread = once, expanded = once;
    spread.insert(spread.begin() + 1, 1);
    expanded.insert(expanded.begin() + 1, times);
    if (flow_.type(source).shape == spread && flow_.type(expand->outputs.front()).shape == expanded)
      return Rows(source);
  }
  return times == 1 ? std::optional(value) : std::nullopt;
}

bool RowMoves::IsFilledWith(ValueId value, double number) const {
  const Node* node = Maker(Elements(value));
  if (!node) return false;
  if (node->op == "aten.zeros" || node->op == "aten.zeros_like") return number == 0;
  return number == 1 && (node->op == "aten.ones" || node->op == "aten.ones_like");
}

bool RowMoves::IsRange(ValueId value) const {
  const Node* node = Maker(Elements(value), "aten.arange");
  return node && Call{*node}.Real("start") == 0 &&
         (!Call{*node}.Has("step") || Call{*node}.Real("step") == 1);
}

}  // namespace meshplan

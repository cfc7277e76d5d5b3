#include "core/model/fusion/routing.h"

#include <algorithm>
#include <vector>

#include "core/sharding/rule.h"

namespace meshplan {

std::optional<Routing> Routing::Behind(ValueId index, const Dataflow& flow, const RowMoves& moves) {
  Routing routing(flow, moves);
  if (routing.FindExperts(index)) return routing;
  const Node* node = moves.Maker(index);
  if (!node) return std::nullopt;
  const std::optional<RowMoves::Read> read = moves.ReadOf(index);
  const std::optional<RowMoves::Write> write = moves.WriteOf(index);
  if (read || write) {
    if (routing.FindExperts(read ? read->index : write->index)) return routing;
  } else if (!node->Operands().empty()) {
    if (routing.FindExperts(moves.Elements(node->Operands().front()))) return routing;
  }
  return std::nullopt;
}

// Only a choice among scores is known to name an expert. Other numbers may mark dropped tokens.
bool Routing::FindExperts(ValueId order) {
  const std::optional<ValueId> experts = SortedBy(order);
  const Node* choice = experts ? moves_.Maker(*experts) : nullptr;
  if (!choice || choice->outputs.back() != *experts || !Call{*choice}.Has("dim")) return false;
  const bool is_topk = choice->op == "aten.topk";
  if (!is_topk && choice->op != "aten.argmax" && choice->op != "aten.max") return false;
  const TensorType& scores = flow_.type(choice->Operands().front());
  const int64_t dim = Call{*choice}.Int("dim");
  if (scores.rank() < 2 || (dim != -1 && dim != scores.rank() - 1)) return false;
  order_ = order;
  experts_ = *experts;
  choices_ = is_topk ? flow_.type(*experts).shape.back() : 1;
  count_ = scores.shape.back();
  return choices_ > 0;
}

// The vector that this one puts in ascending order.
std::optional<ValueId> Routing::SortedBy(ValueId order) const {
  const Node* sort = moves_.Maker(order);
  if (!sort || (sort->op != "aten.argsort" && sort->op != "aten.sort")) return std::nullopt;
  if (sort->outputs.back() != order || flow_.type(order).rank() != 1) return std::nullopt;
  if (Call{*sort}.Bool("descending")) return std::nullopt;
  return moves_.Elements(sort->Operands().front());
}

// What was divided by the number of a token's choices, and rounded down.
std::optional<ValueId> Routing::Dividend(ValueId value) const {
  const Node* node = moves_.Maker(value);
  if (!node || node->Operands().size() != 1) return std::nullopt;
  if (!RoundsQuotient(*node) || Call{*node}.Real("other") != static_cast<double>(choices_))
    return std::nullopt;
  return moves_.Elements(node->Operands().front());
}

bool Routing::IsInverse(ValueId value) const {
  if (const std::optional<RowMoves::Write> write = moves_.WriteOf(value)) {
    return !write->adds && IsOrder(write->index) && moves_.IsRange(write->source) &&
           flow_.type(value).shape == flow_.type(order_).shape;
  }
  return SortedBy(value) == order_;
}

bool Routing::IsTokens(ValueId value) const {
  if ((choices_ == 1 && IsOrder(value)) || Dividend(value) == order_) return true;
  const std::optional<RowMoves::Read> read = moves_.ReadOf(value);
  if (!read || !IsOrder(read->index)) return false;
  std::optional<ValueId> range = moves_.Repeated(read->source, choices_);
  if (!range) range = Dividend(moves_.Elements(read->source));
  return range && moves_.IsRange(*range);
}

bool Routing::IsSortedExperts(ValueId value) const {
  value = moves_.Elements(value);
  if (const std::optional<RowMoves::Read> read = moves_.ReadOf(value))
    return moves_.Elements(read->source) == experts_ && IsOrder(read->index);
  const Node* sort = moves_.Maker(value, "aten.sort");
  return sort && sort->outputs == std::vector{value, order_};
}

std::optional<ValueId> Routing::TableOf(ValueId value) const {
  if (const std::optional<RowMoves::Read> read = moves_.ReadOf(value))
    return IsSortedExperts(read->index) ? std::optional(read->source) : std::nullopt;
  const Node* repeat = moves_.Maker(value, "aten.repeat_interleave");
  if (!repeat || repeat->overload != "self_Tensor") return std::nullopt;
  const Call call{*repeat};
  const ValueId counts = call.Tensor("repeats").id;
  const bool is_by_expert = call.Has("dim") && call.Int("dim") == 0 &&
                            flow_.type(counts).shape == Shape{count_} && IsCounts(counts);
  return is_by_expert ? std::optional(call.Tensor("self").id) : std::nullopt;
}

// `histc` counts in floating-point numbers, which are then made integers.
ValueId Routing::BeforeRounding(ValueId value) const {
  value = moves_.Elements(value);
  const Node* cast = moves_.Maker(value);
  const bool is_wide = cast && IsCopy(*cast) && flow_.type(value).dtype.bytes() >= 4;
  return is_wide ? moves_.Elements(cast->Operands().front()) : value;
}

bool Routing::IsCounts(ValueId value) const {
  const auto is_experts = [&](ValueId each) {
    return moves_.Elements(each) == experts_ || IsSortedExperts(each);
  };
  value = BeforeRounding(value);
  if (const std::optional<RowMoves::Write> write = moves_.WriteOf(value)) {
    return write->adds && moves_.IsFilledWith(write->base, 0) && is_experts(write->index) &&
           moves_.IsFilledWith(write->source, 1);
  }
  if (const Node* histogram = moves_.Maker(value, "aten.histc")) {
    const Call call{*histogram};
    const auto end = static_cast<double>(count_);
    return is_experts(call.Tensor("self").id) && call.Real("min") == 0 &&
           (call.Real("max") == end || call.Real("max") == end - 1);
  }
  const Node* sum = moves_.Maker(value, "aten.sum");
  if (!sum) return false;
  const ValueId table = sum->Operands().front();
  const Node* marks = moves_.Maker(moves_.Rows(table), "aten.one_hot");
  const Shape dims = Call{*sum}.Ints("dim");
  const int last = flow_.type(table).rank() - 1;
  return marks && is_experts(marks->Operands().front()) && std::ssize(dims) == last &&
         std::ranges::all_of(dims, [&](int64_t dim) { return dim != last && dim != -1; });
}

std::optional<ValueId> Routing::SummedUpBy(ValueId value) const {
  const Node* sums = moves_.Maker(BeforeRounding(value), "aten.cumsum");
  if (!sums || flow_.type(sums->outputs.front()).shape != Shape{count_}) return std::nullopt;
  return sums->Operands().front();
}

bool Routing::IsEnds(ValueId value) const {
  if (const std::optional<ValueId> counts = SummedUpBy(value)) return IsCounts(*counts);
  value = BeforeRounding(value);
  if (flow_.type(value).shape != Shape{count_}) return false;
  const Node* search = moves_.Maker(value, "aten.searchsorted");
  return search && search->Operands().size() == 2 && Call{*search}.Bool("right") &&
         IsSortedExperts(search->Operands()[0]) && moves_.IsRange(search->Operands()[1]);
}

}  // namespace meshplan

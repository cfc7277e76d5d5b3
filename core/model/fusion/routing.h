// The integers with which a model sorts its tokens by expert. A *choice* is one token's choice of
// one expert, and choices are numbered token by token.

#ifndef MESHPLAN_CORE_MODEL_FUSION_ROUTING_H_
#define MESHPLAN_CORE_MODEL_FUSION_ROUTING_H_

#include <cstdint>
#include <optional>

#include "core/model/fusion/row_moves.h"

namespace meshplan {

class Routing {
 public:
  // From a vector that is the order of the choices by expert, their tokens, or the order's inverse.
  static std::optional<Routing> Behind(ValueId index, const Dataflow& flow, const RowMoves& moves);

  ValueId experts() const { return experts_; }  // Its last dimension has a token's choices.
  int64_t choices() const { return choices_; }  // Of one token.

  bool IsOrder(ValueId value) const { return moves_.Elements(value) == order_; }
  bool IsInverse(ValueId value) const;  // Each choice's place in the order.
  bool IsTokens(ValueId value) const;   // The token at each place.
  bool IsEnds(ValueId value) const;     // The place after each expert's last choice.
  bool IsCounts(ValueId value) const;   // How many choices each expert has.

  // The vector, with an entry for each expert, of which a value is the cumulative sum.
  std::optional<ValueId> SummedUpBy(ValueId value) const;

  // The tensor from which a value has, at each place, the row of that place's expert.
  std::optional<ValueId> TableOf(ValueId value) const;

 private:
  Routing(const Dataflow& flow, const RowMoves& moves) : flow_(flow), moves_(moves) {}

  bool FindExperts(ValueId order);
  std::optional<ValueId> SortedBy(ValueId order) const;
  std::optional<ValueId> Dividend(ValueId value) const;
  ValueId BeforeRounding(ValueId value) const;
  bool IsSortedExperts(ValueId value) const;

  const Dataflow& flow_;
  const RowMoves& moves_;
  ValueId order_ = 0, experts_ = 0;
  int64_t choices_ = 0, count_ = 0;  // The latter is that of the experts.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_FUSION_ROUTING_H_

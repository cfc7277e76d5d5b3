#include "core/model/fusion/padding.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <vector>

#include "core/sharding/rule.h"

namespace meshplan {
namespace {

class Padding {
 public:
  // A sum, by how often it has each term. All but a row's position are those of the row's expert.
  enum Term { kPosition, kCount, kCountsUpTo, kPadded, kPaddedUpTo };
  using Terms = std::array<int, 5>;

  Padding(ValueId padded, const Routing& routing, const Dataflow& flow, const RowMoves& moves)
      : padded_(moves.Elements(padded)), routing_(routing), flow_(flow), moves_(moves) {}

  // By how much at least each expert's entry exceeds its count.
  std::optional<double> Surplus(ValueId value, int depth = 0) const {
    if (routing_.IsCounts(value)) return 0;
    const Node* node = VectorMaker(value, depth);
    if (!node) return std::nullopt;
    const Call call{*node};
    std::vector<ValueId> operands = node->Operands();
    std::optional<double> change;
    if (operands.size() == 2 && SignOf(*node) == 1) {
      const Node* rest = VectorMaker(operands[1], depth);
      if (rest && rest->op == "aten.remainder" && NumberOf(*rest) > 0) change = 0;
    } else if (operands.size() == 1 && SignOf(*node) != 0) {
      change = SignOf(*node) * call.Real("other");
    } else if (node->op == "aten.clamp_min" || (node->op == "aten.clamp" && !call.Has("max"))) {
      change = 0;
    } else if (const std::optional<double> multiple = NumberOf(*node); node->op == "aten.mul") {
      const Node* quotient = VectorMaker(operands[0], depth);
      if (!quotient || !RoundsQuotient(*quotient) || multiple < 1 ||
          NumberOf(*quotient) != multiple)
        return std::nullopt;
      operands = quotient->Operands();
      change = 1 - *multiple;
    }
    if (!change || *change != std::floor(*change)) return std::nullopt;
    const std::optional<double> before = Surplus(operands[0], depth + 1);
    return before ? std::optional(*before + *change) : std::nullopt;
  }

  // Adds a vector to `sum`, if it is a sum of the terms. It has an entry for each sorted row, or
  // else for each expert.
  bool Add(ValueId value, bool by_row, int factor, Terms& sum, int depth = 0) const {
    std::optional<Term> term = by_row ? std::nullopt : TermOf(value);
    if (by_row && moves_.IsRange(value)) term = kPosition;
    if (term) {
      sum[*term] += factor;
      return true;
    }
    const Node* node = VectorMaker(value, depth);
    if (!node) return false;
    if (const std::optional<ValueId> table = routing_.TableOf(node->outputs.front()))
      return by_row && Add(*table, /*by_row=*/false, factor, sum, depth + 1);
    const std::vector<ValueId> operands = node->Operands();
    if (!by_row && node->op == "aten.cumsum") {
      Terms each = {};
      if (!Add(operands[0], /*by_row=*/false, factor, each, depth + 1)) return false;
      sum[kCountsUpTo] += each[kCount];
      sum[kPaddedUpTo] += each[kPadded];
      return each[kCountsUpTo] == 0 && each[kPaddedUpTo] == 0;
    }
    const auto is_whole = [&](ValueId x) { return flow_.type(x).shape == flow_.type(value).shape; };
    return SignOf(*node) != 0 && operands.size() == 2 && std::ranges::all_of(operands, is_whole) &&
           Add(operands[0], by_row, factor, sum, depth + 1) &&
           Add(operands[1], by_row, factor * SignOf(*node), sum, depth + 1);
  }

 private:
  // 1 for a plain sum, -1 for a plain difference, and else 0.
  static int SignOf(const Node& node) {
    const int sign = node.op == "aten.add" ? 1 : node.op == "aten.sub" ? -1 : 0;
    return sign != 0 && Call{node}.Real("alpha") == 1 ? sign : 0;
  }

  // Its second argument, if that is a number.
  static std::optional<double> NumberOf(const Node& node) {
    if (node.Operands().size() != 1 || !Call{node}.Has("other")) return std::nullopt;
    return Call{node}.Real("other");
  }

  const Node* VectorMaker(ValueId value, int depth) const {
    constexpr int kMaxDepth = 10;  // A graph may read each of its sums twice.
    value = moves_.Elements(value);
    return depth < kMaxDepth && flow_.type(value).rank() == 1 ? moves_.Maker(value) : nullptr;
  }

  std::optional<Term> TermOf(ValueId value) const {
    if (moves_.Elements(value) == padded_) return kPadded;
    return routing_.IsCounts(value) ? std::optional(kCount) : std::nullopt;
  }

  const ValueId padded_;
  const Routing& routing_;
  const Dataflow& flow_;
  const RowMoves& moves_;
};

}  // namespace

bool ArePaddedPlaces(ValueId places, ValueId ends, const Routing& routing, const Dataflow& flow,
                     const RowMoves& moves) {
  const std::optional<ValueId> padded = routing.SummedUpBy(ends);
  if (!padded) return false;
  const Padding padding(*padded, routing, flow, moves);
  Padding::Terms sum = {};
  return padding.Surplus(*padded) >= 0 && padding.Add(places, /*by_row=*/true, 1, sum) &&
         sum == Padding::Terms{1, 1, -1, -1, 1};
}

}  // namespace meshplan

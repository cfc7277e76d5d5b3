// The many ways in which PyTorch code says that it reads, writes or repeats rows.

#ifndef MESHPLAN_CORE_MODEL_FUSION_ROW_MOVES_H_
#define MESHPLAN_CORE_MODEL_FUSION_ROW_MOVES_H_

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/model/fusion/dataflow.h"

namespace meshplan {

class RowMoves {
 public:
  // `source[index]`
  struct Read {
    ValueId source, index;
  };
  // `base[index] = source`, or with `+=`.
  struct Write {
    ValueId base, index, source;
    bool adds;
  };

  // Of the nodes that may pass a gradient on, it sees only those in this grad mode.
  RowMoves(const Dataflow& flow, bool no_grad) : flow_(flow), no_grad_(no_grad) {}

  // The node that makes a value, if it is of this op, or of any for none.
  const Node* Maker(ValueId value, std::string_view op = "") const;

  // The earliest value with the same elements in the same order, but for rounding.
  ValueId Elements(ValueId value) const { return Earliest(value, /*keeps_rows=*/false); }
  // The same among those whose last dimension is the same too.
  ValueId Rows(ValueId value) const { return Earliest(value, /*keeps_rows=*/true); }

  // What the node that makes a value does to a vector or a matrix. An index is as `Elements` gives.
  std::optional<Read> ReadOf(ValueId value) const;
  std::optional<Write> WriteOf(ValueId value) const;

  // The tensor of which a vector or a matrix has each row so many times in turn.
  std::optional<ValueId> Repeated(ValueId value, int64_t times) const;

  bool IsFilledWith(ValueId value, double number) const;
  bool IsRange(ValueId value) const;  // 0, 1, 2, …

 private:
  ValueId Earliest(ValueId value, bool keeps_rows) const;
  std::optional<ValueId> IndexOf(const Node& node) const;

  const Dataflow& flow_;
  const bool no_grad_;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_FUSION_ROW_MOVES_H_

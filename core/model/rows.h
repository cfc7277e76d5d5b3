// Follows the rows of the batch through a model, to decide whether they are independent. Only then
// may the batch be cut into micro-batches: a batch norm or a contrastive loss would train something
// else.

#ifndef MESHPLAN_CORE_MODEL_ROWS_H_
#define MESHPLAN_CORE_MODEL_ROWS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "core/model/model.h"

namespace meshplan {

// Where a tensor or a loop nest counts the rows of the batch. Tokens that were viewed from (b, s)
// have them in dimension 0 with one block, and the scores of a contrastive loss have them twice.
using RowDigits = absl::InlinedVector<Split, 2>;

// How the batch's rows, which are dimension 0 of the user inputs, pass through a model.
struct Rows {
  int64_t count = 1;
  // The inputs have so many blocks of rows, and a part of the batch takes its share of each. With
  // chosen answers before rejected ones it is 2, so that pairs stay together.
  int64_t blocks = 1;
  std::vector<RowDigits> of_value;  // By ValueId, for searched values.
  std::vector<RowDigits> of_loops;  // By NodeId, for searched nodes. A `dim` is a factor.
  std::vector<bool> is_term;        // By ValueId: it is the mean of what the batch's parts give.

  // The batch can be cut into any number of equal parts that divides this.
  int64_t max_parts = 1;
  // The first node that gives something else on parts of the batch than on the whole: outside the
  // balancing loss of a router, and inside it.
  std::optional<NodeId> interaction, router;

  // Whether this split of a value deals out its rows.
  bool Splits(ValueId value, const Split& split) const;
};

// The number of rows in a batch: the most common first dimension of the user inputs, or of those
// that may be padded if there are any. A size above 1 wins over 1, and then the earliest.
Size RowCount(const Graph& graph);

Rows FindRows(const Model& model);

// Where a node's operand or output has the digits of its loops.
RowDigits DigitsIn(const Rule& rule, const Rule::Tensor& tensor, const RowDigits& loops);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_ROWS_H_

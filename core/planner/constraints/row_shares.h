// Unequal rows: where the devices along mesh axis 0 differ in speed, the faster get more rows.
//
// All ranks of a mesh run one program, which takes any number of rows up to a bound. So the model
// is planned for a larger batch, in which every position has the largest share, and each step
// leaves the others' room partly empty. For 8 rows on two devices, of which one is three times as
// fast:
//
//     position   0 1 2 3 4 5 | 6 7 8 9 10 11
//     row        0 1 2 3 4 5 | 6 . . 7 .  .

#ifndef MESHPLAN_CORE_PLANNER_CONSTRAINTS_ROW_SHARES_H_
#define MESHPLAN_CORE_PLANNER_CONSTRAINTS_ROW_SHARES_H_

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "core/cluster/parts.h"
#include "core/model/model.h"
#include "core/model/rows.h"
#include "core/sharding/strategy.h"

namespace meshplan {

// Whether the graph, and its evaluation, take any number of rows, and no input has another number
// of entries that varies, as that of images does.
bool HasFreeRows(const Graph& graph);

// The shares of `rows` with which the slowest position ends soonest. `speeds` are by part. They are
// empty if equal ones do that.
RowShares ShareRows(int64_t rows, const Mesh& mesh, absl::Span<const Stretch> stretches,
                    absl::Span<const double> speeds);

// Leaves the strategies in which each position along axis 0 works on its own rows, since no others
// are faster for fewer rows. A node that takes little time keeps all, if it has no such strategy.
void KeepOwnRows(const Model& model, const Rows& rows, NodeId id,
                 std::vector<Strategy>& strategies);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_CONSTRAINTS_ROW_SHARES_H_

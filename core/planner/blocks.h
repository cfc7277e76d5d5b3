#ifndef MESHPLAN_CORE_PLANNER_BLOCKS_H_
#define MESHPLAN_CORE_PLANNER_BLOCKS_H_

#include <vector>

#include "absl/types/span.h"
#include "core/graph/program.h"
#include "core/planner/plan.h"
#include "core/sharding/lowering.h"
#include "core/sharding/model.h"

namespace meshplan {

// Describes a layout for people: a block for each set of segments that differ only in the number
// of their layer. `program` is the layout's, and `keep` has an entry for each segment.
std::vector<Block> Blocks(const Model& model, const Layout& layout, absl::Span<const KeepMode> keep,
                          const Program& program);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_BLOCKS_H_

#ifndef MESHPLAN_CORE_PLANNER_KEEP_MODES_H_
#define MESHPLAN_CORE_PLANNER_KEEP_MODES_H_

#include <optional>
#include <vector>

#include "core/planner/plan.h"
#include "core/sharding/model.h"

namespace meshplan {

// What a keep mode means for one segment. Nodes are counted by their position in it.
struct Keeping {
  KeepMode mode = KeepMode::kAll;
  // The nodes before this position run again. Recomputation stops at the last saved tensor.
  int rerun_end = 0;
  std::vector<int> kept;  // Of those, the ones whose matmul and attention kernels do not.
};

// The modes that differ for this segment, or only the pinned one.
std::vector<Keeping> KeepOptions(const Model& model, const Partition::Segment& segment,
                                 std::optional<KeepMode> pinned);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_KEEP_MODES_H_

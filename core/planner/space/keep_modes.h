// Keep modes are the few fixed ways to recompute a whole segment, among which the solver chooses:
// keep everything, keep the results of products and attention, keep those of attention, or keep
// only the input.

#ifndef MESHPLAN_CORE_PLANNER_SPACE_KEEP_MODES_H_
#define MESHPLAN_CORE_PLANNER_SPACE_KEEP_MODES_H_

#include <optional>
#include <vector>

#include "core/model/model.h"
#include "core/plan/options.h"

namespace meshplan {

// What a keep mode means for one segment. Nodes are counted by their position in it.
struct KeepChoice {
  KeepMode mode = KeepMode::kAll;
  // The nodes before this position run again. Recomputation stops at the last saved tensor.
  int rerun_end = 0;
  std::vector<int> kept;    // Of those, the ones whose matmul and attention kernels do not.
  bool keeps_input = true;  // Only a lower bound can do without it.
};

// The modes that differ for this segment, or only the pinned one.
std::vector<KeepChoice> KeepOptions(const Model& model, const Partition::Segment& segment,
                                    std::optional<KeepMode> pinned);

// By NodeId, how many more times than once its kernels run; its matmuls and attentions if it has
// any.
std::vector<int> Reruns(const Model& model, const Checkpoints& checkpoints);

// The mode that describes a segment with a region, by the matmuls and attentions that run again.
KeepMode ModeOf(const Model& model, const Partition::Segment& segment,
                const std::vector<int>& reruns);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_SPACE_KEEP_MODES_H_

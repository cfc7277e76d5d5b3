#ifndef MESHPLAN_CORE_ANALYSIS_ELEMENTWISE_H_
#define MESHPLAN_CORE_ANALYSIS_ELEMENTWISE_H_

#include <optional>

#include "core/graph/graph.h"
#include "core/graph/meta_info.h"
#include "core/graph/trace.h"

namespace meshplan {

// The memory cost of a node, if it is elementwise: in closed form, unless it was measured. Throws
// if a size overflows.
std::optional<ElementwiseCost> ElementwiseCostOf(const Graph& graph, const Trace& trace, NodeId id);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_ANALYSIS_ELEMENTWISE_H_

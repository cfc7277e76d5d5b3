// The memory costs of elementwise ops in closed form, in bytes. docs/numbers.md has the formulas.

#ifndef MESHPLAN_CORE_META_INFO_ELEMENTWISE_H_
#define MESHPLAN_CORE_META_INFO_ELEMENTWISE_H_

#include <optional>

#include "core/graph/graph.h"
#include "core/runner/meta_info.h"
#include "core/runner/trace.h"

namespace meshplan {

// The memory cost of a node, if it is elementwise: in closed form, unless it was measured. Throws
// if a size overflows.
std::optional<ElementwiseCost> ElementwiseCostOf(const Graph& graph, const Trace& trace, NodeId id);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_META_INFO_ELEMENTWISE_H_

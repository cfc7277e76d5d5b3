// The pass for estimating stacks that have no fused attention.

#ifndef MESHPLAN_CORE_MODEL_UNFUSED_H_
#define MESHPLAN_CORE_MODEL_UNFUSED_H_

#include "core/graph/graph.h"
#include "core/runner/trace.h"

namespace meshplan {

// Spells each fused attention out as two products around a softmax, with the scores in memory.
Graph WithUnfusedAttention(Graph graph, const Trace& trace);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_UNFUSED_H_

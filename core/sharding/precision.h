#ifndef MESHPLAN_CORE_SHARDING_PRECISION_H_
#define MESHPLAN_CORE_SHARDING_PRECISION_H_

#include <optional>

#include "core/graph/graph.h"
#include "core/graph/trace.h"

namespace meshplan {

// The graph as it would have been captured with its floating-point parameters in `compute`, or
// nothing if they are. Buffers and side values keep their dtypes, and are cast where they meet a
// searched value. Losses, and norms with running statistics, stay as wide as they were.
//
// A float32 capture does not tell `x.float()` from `x.to(weight.dtype)`. So such a cast is taken to
// widen a narrow value, and to narrow a value that has been computed wide:
//
//     y = x.to(float32)     bfloat16 -> float32
//     y = y * rsqrt(...)
//     y = y.to(float32)     float32 -> bfloat16
std::optional<Graph> Retyped(const Graph& graph, const Trace& trace, DType compute);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SHARDING_PRECISION_H_

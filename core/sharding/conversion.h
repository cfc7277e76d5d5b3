// How a value gets from the placement in which it is made to the one in which it is read. A split
// one that is read whole takes an all-gather, and its gradient a reduce-scatter.

#ifndef MESHPLAN_CORE_SHARDING_CONVERSION_H_
#define MESHPLAN_CORE_SHARDING_CONVERSION_H_

#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "core/graph/placement.h"

namespace meshplan {

struct ConversionStep {
  Collective collective;
  // The number of parts in which the tensor is before and after.
  int64_t input_parts = 1, output_parts = 1;
  AxisPlacement after;  // On the collective's axis.
};

// The collectives that take a value from one placement to another, and its gradient back. Steps
// that shrink the tensor come first. For a value without a gradient, backward does nothing.
absl::InlinedVector<ConversionStep, 4> Conversion(const Placement& from, const Placement& to,
                                                  const Mesh& mesh, bool has_gradient);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_SHARDING_CONVERSION_H_

// What is assumed about the GPU kernels that no efficiency table has.
//
// Such a kernel takes the time of its roofline, and of two more terms that follow from how it is
// written: memory traffic beyond reading and writing its tensors once, and instructions for each
// element, which the multiprocessors share. The numbers were chosen on whole steps that others
// timed; docs/time.md says how. A measured table takes their place.
#ifndef MESHPLAN_CORE_CLUSTER_ASSUMPTIONS_H_
#define MESHPLAN_CORE_CLUSTER_ASSUMPTIONS_H_

#include <optional>

#include "core/runner/work.h"

namespace meshplan {

struct Assumption {
  double traffic = 1;  // In multiples of the kernel's bytes.
  // On one multiprocessor, for each element that it reads or writes. For arithmetic that is like no
  // other family's, it is for each multiplication.
  double item_nanoseconds = 0;
  // Its arithmetic takes `slowdown` times as long as that of this family at the same shape.
  std::optional<Kernel::Family> like;
  double slowdown = 1;
};

Assumption AssumptionFor(const Kernel& kernel);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_CLUSTER_ASSUMPTIONS_H_

// Collectives on the fake device. They allocate and free as the client's do, and communicate with
// nobody.

#ifndef MESHPLAN_CORE_TORCH_FAKE_COLLECTIVE_H_
#define MESHPLAN_CORE_TORCH_FAKE_COLLECTIVE_H_

#include "core/graph/placement.h"
#include "core/torch/fake/fake_device.h"
#include "core/torch/ops/interpreter.h"

namespace meshplan {

// Its result is differentiable, and saves nothing. Backward starts where forward has finished.
Interpreter::Finish StartCollective(const Collective& collective, const at::Tensor& input,
                                    FakeDevice& device);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_FAKE_COLLECTIVE_H_

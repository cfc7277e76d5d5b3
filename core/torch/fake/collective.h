// Collectives on the fake device, which has no peers.

#ifndef MESHPLAN_CORE_TORCH_FAKE_COLLECTIVE_H_
#define MESHPLAN_CORE_TORCH_FAKE_COLLECTIVE_H_

#include <ATen/core/Tensor.h>

#include "core/graph/placement.h"
#include "core/torch/fake/fake_device.h"

namespace meshplan {

// Allocates and copies as the client's collective does on the first rank, now and in backward, and
// records what would be sent in the device's work.
at::Tensor RunCollective(const Collective& collective, const at::Tensor& input, FakeDevice& device);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_FAKE_COLLECTIVE_H_

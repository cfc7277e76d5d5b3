// The memory that a device's kernel takes from PyTorch's allocator while it runs, and gives back
// before it returns. A Meta kernel takes none.

#ifndef MESHPLAN_CORE_TORCH_KERNELS_WORKSPACE_H_
#define MESHPLAN_CORE_TORCH_KERNELS_WORKSPACE_H_

#include <cstdint>

#include "core/torch/kernels/call.h"

namespace meshplan {

// The most that is live besides the call's arguments and results. It is 0 for a kernel that is not
// in the table, as are all of cuDNN's. Throws if a size overflows.
int64_t WorkspaceBytes(const KernelCall& call, c10::ArrayRef<c10::IValue> results);

// The copies that a kernel makes of operands that its library cannot read, such as a sum's
// broadcast gradient or a slice of a concatenation's. No measurement has seen these.
int64_t ScratchBytes(const KernelCall& call);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_KERNELS_WORKSPACE_H_

// Describes a kernel call for the time model: its family, its FLOPs and the bytes that it reads and
// writes.

#ifndef MESHPLAN_CORE_TORCH_KERNELS_COST_H_
#define MESHPLAN_CORE_TORCH_KERNELS_COST_H_

#include <optional>

#include "core/runner/work.h"
#include "core/torch/kernels/call.h"

namespace meshplan {

Kernel::Kind KindOf(const KernelCall& call);

// What a call computed and moved. A view or a bare allocation runs no kernel.
std::optional<Kernel> CostOf(const KernelCall& call, c10::ArrayRef<c10::IValue> results);

bool DrawsRandomNumbers(const KernelCall& call);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_KERNELS_COST_H_

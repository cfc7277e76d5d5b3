#ifndef MESHPLAN_CORE_ANALYSIS_REPLAY_CHECKPOINT_H_
#define MESHPLAN_CORE_ANALYSIS_REPLAY_CHECKPOINT_H_

#include <ATen/core/Tensor.h>

#include <vector>

#include "absl/status/statusor.h"
#include "core/analysis/fake_device.h"
#include "core/analysis/interpreter.h"
#include "core/graph/program.h"

namespace meshplan {

// Runs a graph as `torch.utils.checkpoint(use_reentrant=False)` does. Only the inputs are saved,
// and the results of the kept nodes' kernels. When backward first needs anything else, the graph
// runs again up to its last saved tensor, with its kernels recorded in `recompute`.
//
// The references, and those in `hooks`, must last until backward has ended.
absl::StatusOr<std::vector<at::Tensor>> RunCheckpointed(const Interpreter& interpreter,
                                                        absl::Span<const at::Tensor> inputs,
                                                        const Interpreter::Hooks& hooks,
                                                        const Checkpoint& checkpoint,
                                                        FakeDevice& device, Work& recompute);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_ANALYSIS_REPLAY_CHECKPOINT_H_

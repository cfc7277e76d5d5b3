#include "core/planner/cost/useful_work.h"

#include "core/cluster/kernel_time.h"

namespace meshplan {

int64_t TokensOf(const Model& model) {
  for (const Node& node : model.graph.nodes) {
    if (node.op != "aten.embedding") continue;
    const ValueId indices = node.Operands().back();
    if (model.reads_batch[indices]) return model.type(indices).elements();
  }
  return 0;
}

double SecondsAtPeak(const Model& model, const Device& device) {
  double seconds = 0;
  for (const NodeTrace& node : model.trace.nodes) {
    for (const Work* work : {&node.forward, &node.backward}) {
      for (const Kernel& kernel : work->kernels) {
        if (!kernel.is_costly()) continue;
        // One of the five products of attention's backward computes the scores again.
        const double fresh = kernel.kind == Kernel::kAttention && kernel.is_backward ? 0.8 : 1;
        const double visible = kernel.causal ? 0.5 : 1;
        seconds += fresh * visible * kernel.flop / PeakFlopPerSecond(kernel, device);
      }
    }
  }
  return seconds;
}

}  // namespace meshplan

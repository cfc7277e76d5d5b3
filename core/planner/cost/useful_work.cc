#include "core/planner/cost/useful_work.h"

#include <algorithm>

#include "core/cluster/kernel_time.h"
#include "core/planner/cost/kernel_counts.h"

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
  for (NodeId id = 0; id < model.graph.nodes.size(); ++id) {
    const Node& node = model.graph.nodes[id];
    for (const Work* work : {&model.trace.nodes[id].forward, &model.trace.nodes[id].backward}) {
      for (Kernel kernel : work->kernels) {
        if (!kernel.is_costly()) continue;
        // PyTorch's unfused attention widens its operands, which is no more useful.
        if (IsAttention(node)) kernel.dtype = model.type(node.outputs.front()).dtype;
        // One of the five products of attention's backward computes the scores again.
        const double fresh = kernel.kind == Kernel::kAttention && kernel.is_backward ? 0.8 : 1;
        const double visible = kernel.causal ? 0.5 : 1;
        seconds += fresh * visible * kernel.flop / PeakFlopPerSecond(kernel, device);
      }
    }
  }
  return seconds;
}

double LeastDeviceSeconds(const Model& model, const Timing& timing) {
  KernelCounts kernels;
  for (NodeId id : model.partition.searched_nodes) {
    const Node& node = model.graph.nodes[id];
    for (const Work* work : {&model.trace.nodes[id].forward, &model.trace.nodes[id].backward}) {
      for (Kernel kernel : work->kernels) {
        if (model.rules[id].may_be_rewritten() && !kernel.is_costly()) continue;
        // A fused kernel may take the place of these products.
        if (IsAttention(node) && kernel.kind != Kernel::kAttention) continue;
        if (node.fp8 == Node::Fp8::kAsked) kernel.dtype = *DType::Named("float8_e4m3fn");
        kernels.Add(kernel);
      }
    }
  }
  return kernels.Sum([&](const Kernel& kernel) {
    double least = timing.Seconds(kernel);
    for (int64_t parts = 2; parts < std::min(kernel.bytes, int64_t{1} << 24); parts *= 2)
      least = std::min(least, parts * timing.Seconds(OnShare(kernel, 1.0 / parts)));
    return least;
  });
}

}  // namespace meshplan

#include "core/planner/space/keep_modes.h"

#include <utility>

#include "absl/algorithm/container.h"

namespace meshplan {
namespace {

int RerunEnd(const Model& model, const std::vector<NodeId>& nodes) {
  for (int end = static_cast<int>(nodes.size()); end > 0; --end) {
    const NodeId id = nodes[end - 1];
    std::vector<StorageId> saved = model.trace.nodes[id].saved;
    if (saved.empty()) continue;
    // Autograd saves operands before it runs the kernel.
    for (ValueId operand : model.graph.nodes[id].Operands())
      std::erase(saved, model.storage(operand));
    return saved.empty() ? end - 1 : end;
  }
  return 0;
}

KeepChoice Apply(KeepMode mode, const Model& model, const Partition::Segment& segment) {
  KeepChoice keep_choice{mode, mode == KeepMode::kAll ? 0 : RerunEnd(model, segment.nodes)};
  const auto is_kept = [&](const Kernel& kernel) {
    return (mode == KeepMode::kMatmul && kernel.kind == Kernel::kMatmul) ||
           (mode != KeepMode::kInput && kernel.kind == Kernel::kAttention);
  };
  for (int position = 0; position < keep_choice.rerun_end; ++position) {
    const NodeId id = segment.nodes[position];
    // Only PyTorch's own kernels can keep their results, and not chunk by chunk.
    const Node& node = model.graph.nodes[id];
    if (node.is_custom() || node.op == kLinearCrossEntropyOp || node.op == kTiledOp) continue;
    if (absl::c_any_of(model.trace.nodes[id].forward.kernels, is_kept)) {
      keep_choice.kept.push_back(position);
    }
  }
  return keep_choice;
}

}  // namespace

std::vector<KeepChoice> KeepOptions(const Model& model, const Partition::Segment& segment,
                                    std::optional<KeepMode> pinned) {
  if (pinned) return {Apply(*pinned, model, segment)};
  std::vector<KeepChoice> options = {KeepChoice()};
  for (KeepMode mode : {KeepMode::kMatmul, KeepMode::kAttention, KeepMode::kInput}) {
    KeepChoice keep_choice = Apply(mode, model, segment);
    if (options.size() > 1 && options.back().kept == keep_choice.kept) options.pop_back();
    if (keep_choice.rerun_end > 0) options.push_back(std::move(keep_choice));
  }
  return options;
}

std::vector<int> Reruns(const Model& model, const Checkpoints& checkpoints) {
  std::vector<int> reruns(model.graph.nodes.size());
  for (const Region& region : checkpoints.regions) {
    std::vector<NodeId> nodes;
    for (NodeId id = region.begin; region.recompute && id < region.end; ++id) {
      if (!absl::c_binary_search(model.partition.side_nodes, id)) nodes.push_back(id);
    }
    nodes.resize(RerunEnd(model, nodes));
    for (NodeId id : nodes) reruns[id] += !absl::c_binary_search(checkpoints.keep, id);
  }
  return reruns;
}

KeepMode ModeOf(const Model& model, const Partition::Segment& segment,
                const std::vector<int>& reruns) {
  for (KeepMode mode : {KeepMode::kInput, KeepMode::kAttention, KeepMode::kMatmul}) {
    const KeepChoice keep_choice = Apply(mode, model, segment);
    bool matches = true;
    for (int position = 0; position < keep_choice.rerun_end; ++position) {
      const NodeId id = segment.nodes[position];
      if (!model.trace.nodes[id].forward.is_costly()) continue;
      matches &= (reruns[id] == 0) == absl::c_linear_search(keep_choice.kept, position);
    }
    if (matches) return mode;
  }
  return KeepMode::kSome;
}

}  // namespace meshplan

#include "core/planner/keep_modes.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "core/graph/status.h"

namespace meshplan {
namespace {

// An op that nobody has described may update a buffer, as batch norm does, and must not run twice.
const Node* NodeThatMustRunOnce(const Model& model, const Partition::Segment& segment) {
  for (NodeId id : segment.nodes) {
    const Node& node = model.graph.nodes[id];
    if (!model.has_rule[id] && absl::c_any_of(node.Operands(), [&](ValueId operand) {
          return model.input(operand) && model.input(operand)->kind == InputKind::kBuffer;
        })) {
      return &node;
    }
  }
  return nullptr;
}

int RerunEnd(const Model& model, const Partition::Segment& segment) {
  for (int end = static_cast<int>(segment.nodes.size()); end > 0; --end) {
    const NodeId id = segment.nodes[end - 1];
    std::vector<StorageId> saved = model.trace.nodes[id].saved;
    if (saved.empty()) continue;
    // Autograd saves operands before it runs the kernel.
    for (ValueId operand : model.graph.nodes[id].Operands())
      std::erase(saved, model.storage(operand));
    return saved.empty() ? end - 1 : end;
  }
  return 0;
}

Keeping Apply(KeepMode mode, const Model& model, const Partition::Segment& segment) {
  Keeping keeping{mode, mode == KeepMode::kAll ? 0 : RerunEnd(model, segment)};
  const auto is_kept = [&](const Kernel& kernel) {
    return (mode == KeepMode::kMatmul && kernel.kind == Kernel::kMatmul) ||
           (mode != KeepMode::kInput && kernel.kind == Kernel::kAttention);
  };
  for (int position = 0; position < keeping.rerun_end; ++position) {
    if (absl::c_any_of(model.trace.nodes[segment.nodes[position]].forward.kernels, is_kept)) {
      keeping.kept.push_back(position);
    }
  }
  return keeping;
}

}  // namespace

absl::StatusOr<std::vector<Keeping>> KeepOptions(const Model& model,
                                                 const Partition::Segment& segment,
                                                 std::optional<KeepMode> pinned) {
  if (const Node* node = NodeThatMustRunOnce(model, segment)) {
    if (pinned.value_or(KeepMode::kAll) == KeepMode::kAll) return std::vector{Keeping()};
    return Invalid("pins: node ", Quoted(node->name), " (", node->op,
                   ") cannot be recomputed, because it may update a buffer");
  }
  if (pinned) return std::vector{Apply(*pinned, model, segment)};
  std::vector<Keeping> options = {Keeping()};
  for (KeepMode mode : {KeepMode::kMatmul, KeepMode::kAttention, KeepMode::kInput}) {
    Keeping keeping = Apply(mode, model, segment);
    if (options.size() > 1 && options.back().kept == keeping.kept) options.pop_back();
    if (keeping.rerun_end > 0) options.push_back(std::move(keeping));
  }
  return options;
}

}  // namespace meshplan

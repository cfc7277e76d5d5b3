#include "core/planner/constraints/targets.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace meshplan {
namespace {

// As of the versions that the client writes settings for.
bool CanRun(Target target, const StandardLayout& l, bool is_mixed) {
  switch (target) {
    case Target::kTorchtitan:  // Without sharding, it has only plain DDP.
      return l.zero == 0 && l.sequence_parallel == (l.tp > 1) &&
             (l.fsdp * l.cp > 1 || l.tp * l.pp == 1 || (l.dp == 1 && !is_mixed));
    case Target::kMegatron:
      return l.zero <= 1 && l.fsdp == 1;
    case Target::kDeepSpeed:  // Its pipeline needs the model rewritten.
      return l.fsdp * l.cp * l.pp == 1 && !l.sequence_parallel && (l.tp == 1 || l.zero <= 2);
  }
  return false;
}

// Every stack gives a rank whole heads, of queries and of keys. To balance causal attention, it
// gives each rank of `cp` two parts of the sequence.
bool SplitsAttentionEvenly(const Model& model, const StandardLayout& layout) {
  const int parts =
      (layout.sequence_parallel ? layout.tp : 1) * (layout.cp > 1 ? 2 * layout.cp : 1);
  return std::ranges::all_of(model.graph.nodes, [&](const Node& node) {
    if (!IsAttention(node)) return true;
    const Shape& keys = model.type(node.Operands()[1]).shape;
    return keys.size() != 4 || (keys[1] % layout.tp == 0 && keys[2] % parts == 0);
  });
}

// torchtitan has neither tied weights in a pipeline, nor experts under `tp` without their own axis.
bool FitsTorchtitansModels(const Model& model, const StandardLayout& layout) {
  const auto is_tied = [](const Input& x) {
    return x.kind == InputKind::kParameter && !x.aliases.empty();
  };
  return (layout.pp == 1 || std::ranges::none_of(model.graph.inputs, is_tied)) &&
         (layout.tp == 1 || ExpertCount(model) == 0);
}

// Each way to store parameters on `ranks` data-parallel ranks.
void AddStorages(StandardLayout layout, int ranks, int devices_per_node,
                 std::vector<StandardLayout>& layouts) {
  layout.dp = ranks;
  for (layout.zero = 0; layout.zero <= (ranks > 1 ? 3 : 0); ++layout.zero)
    layouts.push_back(layout);
  layout.zero = 0;
  const int in_node = std::gcd(ranks, std::max(devices_per_node / layout.tp / layout.cp, 1));
  for (int shards : {ranks, in_node < ranks ? in_node : 1}) {
    layout.fsdp = shards;
    layout.dp = ranks / shards;
    if (shards > 1) layouts.push_back(layout);
  }
}

// Each layout again with its experts dealt out: inside a node, and as widely as they can be.
void AddExperts(Target target, int64_t experts, int devices_per_node,
                std::vector<StandardLayout>& layouts) {
  for (StandardLayout layout : experts > 0 ? layouts : std::vector<StandardLayout>()) {
    const auto most = static_cast<int>(
        std::gcd(experts, target == Target::kTorchtitan ? layout.fsdp : layout.dp));
    const int in_node = std::gcd(most, std::max(devices_per_node / layout.tp / layout.cp, 1));
    for (int ranks : {most, in_node < most ? in_node : 1}) {
      layout.ep = ranks;
      if (ranks > 1) layouts.push_back(layout);
    }
  }
}

}  // namespace

StandardLayout BaseLayout(const PlanOptions& options) {
  if (options.layout) return *options.layout;
  StandardLayout layout;
  if (options.target == Target::kMegatron)
    layout.kernels = {Kernels::Attention::kFlash, /*fused=*/true};
  if (options.target && options.target != Target::kDeepSpeed) layout.reduce_dtype = DType::kFloat32;
  return layout;
}

bool AlwaysHasMasters(Target target) { return target != Target::kTorchtitan; }

std::vector<StandardLayout> TargetLayouts(const PlanOptions& options, const Model& model,
                                          const Arrangement& arrangement, int64_t rows) {
  const auto& [mesh, meshes, interleave, micro_batches, row_shares] = arrangement;
  const int devices_per_node = options.cluster.devices_per_node;
  std::vector<std::pair<int, int>> shapes = {{mesh.front(), mesh.size() > 1 ? mesh.back() : 1}};
  if (mesh.size() == 1 && mesh.front() > 1 && mesh.front() <= devices_per_node)
    shapes.emplace_back(1, mesh.front());
  std::vector<StandardLayout> layouts;
  StandardLayout layout = BaseLayout(options);
  layout.pp = meshes;
  layout.interleave = interleave;
  for (const auto& [outer, tp] : shapes) {
    const auto ranks = static_cast<int>(std::gcd(rows / micro_batches, outer));
    layout.tp = tp;
    layout.cp = outer / ranks;
    layout.micro_batch = static_cast<int>(rows / micro_batches / ranks);
    // Where a stack has sequence parallelism, it only gains.
    layout.sequence_parallel = tp > 1 && options.target != Target::kDeepSpeed;
    AddStorages(layout, ranks, devices_per_node, layouts);
  }
  if (options.target != Target::kDeepSpeed)
    AddExperts(*options.target, ExpertCount(model), devices_per_node, layouts);
  std::erase_if(layouts, [&](const StandardLayout& each) {
    return !CanRun(*options.target, each, options.precision.has_value()) ||
           !SplitsAttentionEvenly(model, each) ||
           (options.target == Target::kTorchtitan && !FitsTorchtitansModels(model, each));
  });
  return layouts;
}

}  // namespace meshplan

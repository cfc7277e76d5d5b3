#include "core/planner/standard/standard_planner.h"

#include <algorithm>
#include <span>

#include "absl/algorithm/container.h"
#include "absl/strings/str_format.h"
#include "core/base/status.h"
#include "core/model/layers.h"
#include "core/planner/constraints/axis_roles.h"
#include "core/planner/space/arrangements.h"

namespace meshplan {
namespace {

using Recompute = StandardLayout::Recompute;

bool HasKernel(const Model& model, NodeId id, Kernel::Kind kind) {
  return absl::c_any_of(model.trace.nodes[id].forward.kernels,
                        [&](const Kernel& kernel) { return kernel.kind == kind; });
}

void AddLayerRegion(const Model& model, std::span<const Partition::Segment> layer,
                    Recompute recompute, Checkpoints& checkpoints) {
  std::vector<NodeId> core;  // The products of two activations.
  int products = 0;
  for (const Partition::Segment& segment : layer) {
    for (NodeId id : segment.nodes) {
      const Node& node = model.graph.nodes[id];
      const bool is_product = HasKernel(model, id, Kernel::kMatmul);
      if (is_product &&
          absl::c_all_of(node.Operands(), [&](ValueId v) { return model.reads_batch[v]; }))
        core.push_back(id);
      const bool is_kept =
          is_product ? products++ % 2 == 0 : HasKernel(model, id, Kernel::kAttention);
      if (recompute == Recompute::kSelectiveOp && is_kept && !node.is_custom())
        checkpoints.keep.push_back(id);
    }
  }
  if (recompute != Recompute::kSelectiveAttention) {
    checkpoints.regions.push_back({layer.front().nodes.front(), layer.back().nodes.back() + 1});
  } else if (core.size() > 1) {  // A fused attention keeps no scores anyway.
    checkpoints.regions.push_back({core[0], core[1] + 1});
  }
}

// Layers that a value is carried through count as one. Where they do not divide, the last stage has
// fewer.
absl::StatusOr<std::vector<int>> EvenCuts(const Model& model, std::span<const int> borders,
                                          int stages) {
  std::vector<int> starts, cuts;
  for (int border : borders.first(borders.size() - 1))
    starts.push_back(std::ranges::upper_bound(model.partition.stage_starts, border)[-1]);
  starts.erase(std::ranges::unique(starts).begin(), starts.end());
  const int layers = static_cast<int>(starts.size());
  if (layers < stages) {
    return Invalid("layout: pp x interleave is ", stages, ", but the model has ", layers,
                   " layers");
  }
  for (int stage = 1; stage < stages; ++stage)
    cuts.push_back(starts[(layers * stage + stages - 1) / stages]);
  return cuts;
}

}  // namespace

absl::Status ValidateLayout(const StandardLayout& layout, const Cluster& cluster) {
  double devices = 1;
  for (const auto& [name, size] : {std::pair{"dp", layout.dp},
                                   {"fsdp", layout.fsdp},
                                   {"cp", layout.cp},
                                   {"tp", layout.tp},
                                   {"pp", layout.pp}}) {
    if (size < 1) return Invalid("layout.", name, " is ", size, ", but must be positive");
    devices *= size;
  }
  if (layout.ep < 1) return Invalid("layout.ep is ", layout.ep, ", but must be positive");
  if (layout.expert_tp < 0 || layout.tp % std::max(layout.expert_tp, 1) != 0)
    return Invalid("layout.expert_tp is ", layout.expert_tp, ", but must divide tp");
  const int of_tensors = AxisRoles::TensorRanksOfExperts(layout), of_data = layout.ep / of_tensors;
  if (layout.ep % of_tensors != 0)
    return Invalid("layout.ep is ", layout.ep, ", but must be a multiple of tp / expert_tp");
  if (layout.tp % of_tensors != 0 ||
      (layout.dp % of_data != 0 && layout.fsdp % of_data != 0 && layout.cp % of_data != 0)) {
    return Invalid("layout.ep is ", layout.ep, ", but must divide tp",
                   layout.expert_tp > 0 ? " / expert_tp" : "", " times one of dp, fsdp and cp");
  }
  if (layout.zero < 0 || layout.zero > 3)
    return Invalid("layout.zero is ", layout.zero, ", but must be from 0 to 3");
  if (layout.interleave < 1)
    return Invalid("layout.interleave is ", layout.interleave, ", but must be positive");
  if (layout.micro_batch < 0)
    return Invalid("layout.micro_batch is ", layout.micro_batch, ", but must be positive");
  if (devices != cluster.devices()) {
    return Invalid("layout: dp x fsdp x cp x tp x pp is ", absl::StrFormat("%.0f", devices),
                   ", but the cluster has ", cluster.devices(), " devices");
  }
  return absl::OkStatus();
}

Workload::MicroBatching StandardPlanner::MicroBatchesOf(const StandardLayout& layout) {
  if (layout.micro_batch == 0) return {};
  return workload_.MicroBatchingFor(static_cast<int>(workload_.whole().rows.count / layout.dp /
                                                     layout.fsdp / layout.micro_batch));
}

absl::StatusOr<ArrangementPlanner*> StandardPlanner::PlannerOf(StandardLayout layout) {
  layout.recompute = Recompute::kNone;
  layout.overlap = false;
  for (const auto& [known, planner] : planners_) {
    if (known == layout) return planner.get();
  }
  const Rows& rows = workload_.whole().rows;
  const int64_t ranks = int64_t{layout.dp} * layout.fsdp,
                at_once = ranks * std::max(layout.micro_batch, 1);
  if (rows.count % at_once != 0) {
    return Invalid("layout: dp x fsdp x micro_batch is ", at_once,
                   ", which does not divide the batch's ", rows.count, " rows");
  }
  if (const int64_t experts = ExpertCount(workload_.whole().model); layout.ep > 1) {
    if (experts == 0)
      return Invalid("layout.ep is ", layout.ep, ", but the model has no routed experts");
    if (experts % layout.ep != 0) {
      return Invalid("layout.ep is ", layout.ep, ", which does not divide the model's ", experts,
                     " experts");
    }
  }
  const Mesh mesh = AxisRoles::MeshOf(layout, workload_.whole().model,
                                      workload_.options().cluster.devices_per_node);
  if (mesh.size() > kMaxMeshAxes)
    return Invalid("layout: it needs ", mesh.size(), " mesh axes, but the limit is ", kMaxMeshAxes);
  const Arrangement arrangement{mesh, layout.pp, layout.interleave,
                                MicroBatchesOf(layout).micro_batches};
  if (const std::string_view why = PipelineObstacle(workload_, arrangement); !why.empty()) {
    return Invalid("layout: the model cannot run with pp ", layout.pp, ", interleave ",
                   layout.interleave, " and ", arrangement.micro_batches, " micro-batches: ", why);
  }
  ASSIGN_OR_RETURN(auto planner, ArrangementPlanner::Make(workload_, arrangement, &layout),
                   "layout: ");
  return planners_.emplace_back(layout, std::move(planner)).second.get();
}

absl::StatusOr<Candidate> StandardPlanner::Estimate(const StandardLayout& layout) {
  RETURN_IF_ERROR(ValidateLayout(layout, workload_.options().cluster));
  ASSIGN_OR_RETURN(ArrangementPlanner* const planner, PlannerOf(layout));
  const Model& model = planner->model();
  const std::vector<int> borders = LayerBorders(model);
  const int layers = static_cast<int>(borders.size()) - 1;
  ASSIGN_OR_RETURN(std::vector<int> cuts, EvenCuts(model, borders, layout.pp * layout.interleave));
  Checkpoints checkpoints;
  for (int layer = 0; layer < layers && layout.recompute != Recompute::kNone; ++layer) {
    AddLayerRegion(model,
                   std::span(model.partition.segments)
                       .subspan(borders[layer], borders[layer + 1] - borders[layer]),
                   layout.recompute, checkpoints);
  }
  if (!layout.overlap) return planner->With(std::move(checkpoints), std::move(cuts), {});
  std::optional<Candidate> best;
  for (int slices : kTuning.slice_counts) {
    ASSIGN_OR_RETURN(const Candidate sliced, planner->With(checkpoints, cuts, {.slices = slices}));
    if (CanBeat(sliced.seconds(), best)) best = sliced;
  }
  return *best;
}

absl::StatusOr<Finding> StandardPlanner::Find(const StandardLayout& layout) {
  ASSIGN_OR_RETURN(const Candidate candidate, Estimate(layout));
  Finding finding{.winner = candidate, .layout = layout};
  if (const std::string why = MicroBatchesOf(layout).why; !why.empty()) {
    finding.layout->micro_batch = 0;
    finding.warnings.push_back(why);
  }
  return finding;
}

}  // namespace meshplan

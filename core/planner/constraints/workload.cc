#include "core/planner/constraints/workload.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/memory/memory.h"
#include "core/base/status.h"
#include "core/base/tuning.h"
#include "core/cluster/parts.h"
#include "core/graph/resize.h"
#include "core/lowering/evaluation.h"
#include "core/lowering/micro_batch.h"
#include "core/planner/constraints/residence.h"
#include "core/planner/constraints/row_shares.h"
#include "core/planner/constraints/targets.h"
#include "core/planner/cost/useful_work.h"

namespace meshplan {
namespace {

std::optional<Precision> PrecisionOf(const Graph& graph, const PlanOptions& options) {
  const std::optional<DType> reduce = BaseLayout(options).reduce_dtype;
  const bool has_masters = options.target && AlwaysHasMasters(*options.target);
  std::optional<Precision> precision = options.precision;
  for (const Input& input : graph.inputs) {
    if (precision || !input.requires_grad || !(reduce || has_masters)) continue;
    const DType own = input.type.dtype;
    precision = {own, has_masters && own.bytes() == 2 ? DType::kFloat32 : own, own};
  }
  if (precision && reduce) precision->reduce = *reduce;
  return precision;
}

AttentionKernel AttentionKernelOf(const PlanOptions& options) {
  const Device& device = options.cluster.device;
  if (device.type == DeviceType::kCpu) return AttentionKernel::kCpu;
  if (device.emulates_bfloat16) return AttentionKernel::kNone;  // It is too old for either.
  const bool is_free = BaseLayout(options).kernels.attention == Kernels::Attention::kPyTorch;
  return device.cudnn_attention && is_free ? AttentionKernel::kCudnn : AttentionKernel::kFlash;
}

absl::StatusOr<Model> CutBatch(const Model& whole, const Rows& rows, int count, Runner& runner) {
  if (rows.max_parts % count != 0) {
    return Invalid("the model's shapes allow only divisors of ", rows.max_parts);
  }
  ASSIGN_OR_RETURN(Model model, MicroBatchOf(whole, rows, count, runner),
                   "the model cannot run on a part of its batch: ");
  return model;
}

double KernelSeconds(const Trace& trace, const Cluster& cluster) {
  const Timing timing(cluster, {1});
  double seconds = 1e-12;
  for (const NodeTrace& node : trace.nodes) {
    seconds += timing.KernelSeconds(node.forward) + timing.KernelSeconds(node.backward);
  }
  return seconds;
}

// Those along which the first product over the batch is split by rows.
Axes DataAxes(const Workload::Part& part, const Layout& layout) {
  for (NodeId id = 0; id < part.model.graph.nodes.size(); ++id) {
    if (!layout.strategies[id] || !part.model.trace.nodes[id].forward.is_costly()) continue;
    const ValueId value = part.model.graph.nodes[id].outputs.front();
    if (part.rows.of_value[value].empty()) continue;
    const Placement& placement = layout.strategies[id]->outputs.front();
    Axes axes = AxesOf(placement, AxisPlacement::kShard);
    absl::erase_if(axes, [&](int axis) { return !part.rows.Splits(value, placement[axis].split); });
    return axes;
  }
  return {};
}

}  // namespace

Workload::Workload(const Graph& graph, const PlanOptions& options, Runner& runner)
    : graph_(&graph),
      options_(&options),
      runner_(&runner),
      rewrites_{PrecisionOf(graph, options),
                BaseLayout(options).kernels.attention == Kernels::Attention::kUnfused} {
  rewrites_.attention = AttentionKernelOf(options);
  if (options.compile) rewrites_.compiles_for = options.cluster.device.type;
  rewrites_.starts_with_gradients = options.accumulate;
  if (rewrites_.precision && options.cluster.device.fp8_flop_per_second == 0) {
    rewrites_.precision->fp8_products = false;
  }
  if (!options.residence) return;
  for (const auto& [name, parameter] : options.residence->parameters) {
    rewrites_.stored[name] = parameter.dtype;
  }
}

absl::StatusOr<std::unique_ptr<Workload>> Workload::Make(const Graph& graph,
                                                         const PlanOptions& options, Runner& runner,
                                                         bool is_standard) {
  auto workload = absl::WrapUnique(new Workload(graph, options, runner));
  const bool is_free_on_cuda = !is_standard && options.cluster.device.type == DeviceType::kCuda;
  workload->rewrites_.fusions = {
      .losses = !is_standard || BaseLayout(options).chunked_loss,
      // Only CUDA has the kernel, and a compiled block takes in the casts around it too.
      .norms = is_free_on_cuda && !options.compile,
      .attention = is_free_on_cuda};
  if (!is_standard) {
    workload->rewrites_.tiled_mlp_bytes =
        kTuning.tiled_mlp_share * options.cluster.devices() * options.cluster.device.memory_bytes;
  }
  ASSIGN_OR_RETURN(workload->whole_, workload->WholeOf(graph));
  workload->shares_rows_ = !options.cluster.parts.empty() && !is_standard &&
                           workload->whole_.rows.blocks == 1 && HasFreeRows(graph);
  for (const Cluster& part : options.cluster.parts) {
    const Trace& trace = workload->whole_.model.trace;
    workload->speeds_.push_back(KernelSeconds(trace, options.cluster) / KernelSeconds(trace, part));
  }
  if (options.micro_batches == 0) return workload;
  if (const int64_t rows = workload->whole_.rows.count; rows % options.micro_batches != 0) {
    return Invalid("micro_batches is ", options.micro_batches,
                   ", which does not divide the batch's ", rows, " rows");
  }
  workload->micro_batching_ = workload->MicroBatchingFor(options.micro_batches);
  return workload;
}

Workload::MicroBatching Workload::MicroBatchingFor(int wanted) {
  const std::string why = whole_.rows.interaction && !options_->per_micro_batch
                              ? WhyOneMicroBatch()
                              : std::string(PartOf(wanted).status().message());
  if (wanted == 1 || why.empty()) return {wanted};
  return {1, absl::StrCat("the batch runs whole and not in ", wanted, " micro-batches: ", why)};
}

std::string Workload::WhyOneMicroBatch() const {
  if (options_->per_micro_batch || micro_batches() > 1) return "";
  if (const std::optional<NodeId> id = whole_.rows.interaction) {
    return absl::StrCat("the rows of the batch interact in ",
                        Mention(whole_.model.graph.nodes[*id]),
                        ". To compute that for each micro-batch, set per_micro_batch");
  }
  if (!whole_.rows.router) return "";
  return "the routers' balancing loss ties its rows together. To compute that for each "
         "micro-batch, set per_micro_batch";
}

Timing Workload::TimingOn(const Arrangement& arrangement) const {
  const Cluster& all = options_->cluster;
  return {arrangement.devices() < all.devices() ? RanksOf(all, 0, arrangement.devices()) : all,
          arrangement.mesh, BaseLayout(*options_).kernels, arrangement.row_shares};
}

int64_t Workload::ExtraBytes(const Mesh& mesh, int index) const {
  if (options_->memory_budget) return 0;
  return meshplan::ExtraBytes(options_->cluster, index * DevicesOf(mesh), DevicesOf(mesh));
}

std::vector<int64_t> Workload::NeededBytes(const Prediction& prediction, const Mesh& mesh) const {
  if (prediction.stages.empty()) return {prediction.peak.total() - ExtraBytes(mesh, 0)};
  std::vector<int64_t> needed;
  for (const StageSummary& stage : prediction.stages) {
    if (stage.mesh == needed.size())  // Its later stages have the same peak.
      needed.push_back(stage.peak_bytes - ExtraBytes(mesh, stage.mesh));
  }
  return needed;
}

std::vector<double> Workload::Speeds(const Arrangement& arrangement) const {
  std::vector<double> speeds(arrangement.meshes,
                             speeds_.empty() ? 1 : std::numeric_limits<double>::infinity());
  const RowShares& shares = arrangement.row_shares;
  const double equal = 1.0 * whole_.rows.count / arrangement.micro_batches / arrangement.mesh[0];
  for (const Stretch& stretch :
       Stretches(options_->cluster, arrangement.mesh, arrangement.meshes)) {
    const double load = shares.empty() ? 1 : MostRows(shares, stretch) / equal;
    if (load > 0)
      speeds[stretch.mesh] = std::min(speeds[stretch.mesh], speeds_[stretch.part] / load);
  }
  return speeds;
}

RowShares Workload::RowSharesFor(const Arrangement& arrangement) const {
  if (!shares_rows_) return {};
  return ShareRows(whole_.rows.count / arrangement.micro_batches, arrangement.mesh,
                   Stretches(options_->cluster, arrangement.mesh, arrangement.meshes), speeds_);
}

int64_t Workload::PlannedRows(const Arrangement& arrangement) const {
  if (arrangement.row_shares.empty()) return whole_.rows.count;
  return MostRows(arrangement.row_shares) * arrangement.mesh[0] * arrangement.micro_batches;
}

absl::StatusOr<Workload::Part> Workload::WholeOf(const Graph& graph) const {
  ASSIGN_OR_RETURN(Model model, BuildModel(graph, *runner_, rewrites_));
  return Described(std::move(model), graph);
}

absl::StatusOr<Workload::Part> Workload::Described(Model model, const Graph& graph) const {
  ASSIGN_OR_RETURN(Pins pins, ResolvePins(*options_, model));
  if (options_->residence) RETURN_IF_ERROR(PinResidence(*options_, model, pins));
  Rows rows = FindRows(model);
  return Part{std::move(model), std::move(rows), std::move(pins), &graph};
}

absl::StatusOr<const Workload::Part*> Workload::PartOf(int micro_batches) {
  return PartOf(whole_, micro_batches);
}

absl::StatusOr<const Workload::Part*> Workload::PartOf(const Arrangement& arrangement) {
  if (arrangement.row_shares.empty()) return PartOf(arrangement.micro_batches);
  const int64_t rows = PlannedRows(arrangement);
  const absl::StatusOr<Graph>& graph =
      resized_.Get(rows, [&] { return Resized(*graph_, rows, /*seq=*/0); });
  RETURN_IF_ERROR(graph.status());
  const absl::StatusOr<Part>& whole = parts_.Get({rows, 1}, [&] { return WholeOf(*graph); });
  RETURN_IF_ERROR(whole.status());
  return PartOf(*whole, arrangement.micro_batches);
}

absl::StatusOr<const Workload::Part*> Workload::PartOf(const Part& whole, int micro_batches) {
  if (micro_batches == 1) return &whole;
  const absl::StatusOr<Part>& part =
      parts_.Get({whole.rows.count, micro_batches}, [&]() -> absl::StatusOr<Part> {
        ASSIGN_OR_RETURN(Model model, CutBatch(whole.model, whole.rows, micro_batches, *runner_));
        return Described(std::move(model), *whole.graph);
      });
  RETURN_IF_ERROR(part.status());
  return &*part;
}

absl::StatusOr<Program> Workload::Evaluation(const Part& part, const Layout& layout,
                                             const Program& program) const {
  if (graph_->evaluation->nodes.empty()) return Program();
  Rewrites rewrites = rewrites_;
  for (const Input& input : whole_.model.graph.inputs) {
    const std::string& name = whole_.model.graph.value_names[input.value];
    rewrites.used[name] = input.type.dtype;
    rewrites.stored[name] = input.stored();
  }
  ASSIGN_OR_RETURN(const Model whole, BuildModel(*part.graph->evaluation, *runner_, rewrites));
  if (!part.model.part) return LowerEvaluation(whole, part.model, layout, program);
  const Rows rows = FindRows(whole);
  if (rows.interaction && !options_->per_micro_batch) {
    return Invalid("the rows of the batch interact in ",
                   Mention(whole.graph.nodes[*rows.interaction]));
  }
  ASSIGN_OR_RETURN(const Model model, CutBatch(whole, rows, part.model.micro_batches(), *runner_));
  return LowerEvaluation(model, part.model, layout, program);
}

void Workload::Complete(const Part& part, const Layout& layout, Plan& plan) const {
  plan.tokens = TokensOf(whole_.model);
  if (part.graph != graph_) {
    plan.program.schedule.rows = whole_.rows.count;
    absl::c_copy_if(graph_->inputs, std::back_inserter(plan.batch),
                    [](const Input& input) { return input.kind == InputKind::kUser; });
  }
  const Cluster& cluster = options_->cluster;
  double steps_at_peak = 0, most_steps = 0;  // In a second.
  for (const Cluster& kind : cluster.parts.empty() ? std::vector{cluster} : cluster.parts) {
    const Timing timing(kind, {1}, BaseLayout(*options_).kernels);
    steps_at_peak += kind.devices() / SecondsAtPeak(whole_.model, kind.device);
    most_steps += kind.devices() / LeastDeviceSeconds(whole_.model, timing);
  }
  plan.seconds_at_peak = cluster.devices() / steps_at_peak;
  plan.least_step_seconds = 1 / most_steps;
  // A rank's run of rows would have only half of each pair.
  if (whole_.rows.blocks == 1) plan.data_axes = DataAxes(part, layout);
  plan.warnings = MissingRuleWarnings(whole().model);
  if (const int64_t used = DevicesOf(layout.mesh) * layout.meshes; used < cluster.devices()) {
    plan.warnings.push_back(absl::StrCat("it uses only the first ", used, " of the ",
                                         cluster.devices(),
                                         " devices, since more would be no faster"));
  }
  if (options_->precision && options_->precision->fp8_products &&
      !rewrites_.precision->fp8_products) {
    plan.warnings.emplace_back("the device has no fp8 products, so all are in bfloat16");
  }
  if (!micro_batching_.why.empty()) plan.warnings.push_back(micro_batching_.why);
  if (whole().rows.router && part.model.part && !options_->per_micro_batch) {
    plan.warnings.push_back(
        absl::StrCat("the rows of the batch interact in the routers' balancing loss, so that is "
                     "its mean over the ",
                     part.model.micro_batches(), " micro-batches that were asked for"));
  }
  if (!graph_->evaluation) return;
  absl::StatusOr<Program> evaluation = Evaluation(part, layout, plan.program);
  if (evaluation.ok()) {
    plan.program.evaluation = std::make_shared<const Program>(*std::move(evaluation));
  } else {
    plan.warnings.push_back(absl::StrCat("evaluating will need a server for a program of its own: ",
                                         evaluation.status().message()));
  }
}

}  // namespace meshplan

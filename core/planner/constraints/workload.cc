#include "core/planner/constraints/workload.h"

#include <optional>
#include <string>
#include <utility>

#include "absl/memory/memory.h"
#include "core/base/status.h"
#include "core/lowering/evaluation.h"
#include "core/lowering/micro_batch.h"
#include "core/planner/constraints/residence.h"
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

absl::StatusOr<Model> CutBatch(const Model& whole, const Rows& rows, int count, Runner& runner) {
  if (rows.max_parts % count != 0) {
    return Invalid("the model's shapes allow only divisors of ", rows.max_parts);
  }
  ASSIGN_OR_RETURN(Model model, MicroBatchOf(whole, rows, count, runner),
                   "the model cannot run on a part of its batch: ");
  return model;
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
  rewrites_.compiles = options.compile;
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
  workload->rewrites_.fusions = {
      .losses = !is_standard || BaseLayout(options).chunked_loss,
      // Only CUDA has the kernel, and a compiled block takes in the casts around it too.
      .norms =
          !is_standard && !options.compile && options.cluster.device.type == DeviceType::kCuda};
  ASSIGN_OR_RETURN(Model model, BuildModel(graph, runner, workload->rewrites_));
  ASSIGN_OR_RETURN(workload->whole_, workload->Described(std::move(model)));
  if (options.micro_batches == 0) return workload;
  if (const int64_t rows = workload->whole_.rows.count; rows % options.micro_batches != 0) {
    return Invalid("micro_batches is ", options.micro_batches,
                   ", which does not divide the batch's ", rows, " rows");
  }
  workload->micro_batching_ = workload->MicroBatchingFor(options.micro_batches);
  return workload;
}

Workload::MicroBatching Workload::MicroBatchingFor(int wanted) {
  std::string why;
  if (const std::optional<NodeId> id = whole_.rows.interaction; id && !options_->per_micro_batch) {
    why = absl::StrCat("the rows of the batch interact in ", Mention(whole_.model.graph.nodes[*id]),
                       ". To compute that for each micro-batch, set per_micro_batch");
  } else {
    why = PartOf(wanted).status().message();
  }
  if (wanted == 1 || why.empty()) return {wanted};
  return {1, absl::StrCat("the batch runs whole and not in ", wanted, " micro-batches: ", why)};
}

Timing Workload::TimingOn(const Mesh& mesh) const {
  return {options_->cluster, mesh, BaseLayout(*options_).kernels};
}

absl::StatusOr<Workload::Part> Workload::Described(Model model) const {
  ASSIGN_OR_RETURN(Pins pins, ResolvePins(*options_, model));
  if (options_->residence) RETURN_IF_ERROR(PinResidence(*options_, model, pins));
  Rows rows = FindRows(model);
  return Part{std::move(model), std::move(rows), std::move(pins)};
}

absl::StatusOr<const Workload::Part*> Workload::PartOf(int micro_batches) {
  if (micro_batches == 1) return &whole_;
  const absl::StatusOr<Part>& part = parts_.Get(micro_batches, [&]() -> absl::StatusOr<Part> {
    ASSIGN_OR_RETURN(Model model, CutBatch(whole_.model, whole_.rows, micro_batches, *runner_));
    return Described(std::move(model));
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
  ASSIGN_OR_RETURN(const Model whole, BuildModel(*graph_->evaluation, *runner_, rewrites));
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
  plan.seconds_at_peak = SecondsAtPeak(whole_.model, options_->cluster.device);
  // A rank's run of rows would have only half of each pair.
  if (whole_.rows.blocks == 1) plan.data_axes = DataAxes(part, layout);
  plan.warnings = MissingRuleWarnings(whole().model);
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

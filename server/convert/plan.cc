#include <algorithm>

#include "server/convert/convert.h"

namespace meshplan {
namespace {

void WriteBlock(const Block& block, v1::Block& proto) {
  proto.set_name(block.name);
  proto.set_count(block.count);
  proto.set_keep(EnumToProto<v1::KeepMode>(block.keep));
  proto.set_input_spec(block.input_spec);
  Assign(block.recomputed, proto.mutable_recomputed());
  proto.set_reruns(block.reruns);
  proto.set_offloads(block.offloads);
  proto.set_fp8_products(block.fp8_products);
  proto.set_tile_rows(block.tile_rows);
  proto.set_attention_kernel(block.attention_kernel);
  for (const auto& [rows, recomputes, logits_bytes] : block.chunked_losses) {
    v1::ChunkedLoss& entry = *proto.add_chunked_losses();
    entry.set_rows(rows);
    entry.set_recomputes(recomputes);
    entry.set_logits_bytes(logits_bytes);
  }
  for (const ParameterLayout& layout : block.parameters) {
    v1::ParameterLayout& entry = *proto.add_parameters();
    Assign(layout.names, entry.mutable_names());
    entry.set_sharding_spec(layout.sharding_spec);
    const auto& storage = layout.storage;
    Assign(storage.shard_axes, entry.mutable_shard_axes());
    Assign(storage.replicate_axes, entry.mutable_replicate_axes());
    entry.set_on_host(storage.on_host);
    if (!storage.shard_axes.empty() || (storage.on_host && storage.needs_group()))
      entry.set_gather(EnumToProto<v1::Gather>(storage.gather));
  }
  for (const CollectiveCount& collective : block.collectives) {
    v1::CollectiveCount& entry = *proto.add_collectives();
    entry.set_kind(EnumToProto<v1::CollectiveKind>(collective.kind));
    entry.set_axis(collective.axis);
    entry.set_count(collective.count);
  }
}

void WriteNode(const NodePlan& node, v1::MetaInfo& proto) {
  proto.set_name(node.name);
  Assign(node.sharding_spec, proto.mutable_sharding_spec());
  proto.set_fwd_comm(node.fwd_comm);
  proto.set_bwd_comm(node.bwd_comm);
  Assign(node.activation_checkpoint, proto.mutable_activation_checkpoint());
  proto.set_to_offload(node.to_offload);
  proto.set_reruns(node.reruns);
  proto.set_op(node.op);
  proto.set_module_path(node.module_path);
  for (const TensorType& type : node.outputs) *proto.add_outputs() = ToProto(type);
  Assign(node.parameters, proto.mutable_parameters());
  proto.set_saved_size(node.saved_size);
  proto.set_fwd_flop(node.fwd_flop);
  proto.set_bwd_flop(node.bwd_flop);
}

void WriteMemory(const MemoryByKind& memory, v1::MemoryByKind& proto) {
  proto.set_parameter_bytes(memory.parameter_bytes);
  proto.set_gradient_bytes(memory.gradient_bytes);
  proto.set_optimizer_bytes(memory.optimizer_bytes);
  proto.set_input_bytes(memory.input_bytes);
  proto.set_activation_bytes(memory.activation_bytes);
  proto.set_gathered_bytes(memory.gathered_bytes);
  proto.set_workspace_bytes(memory.workspace_bytes);
}

void WritePeriod(const Period& period, v1::Period& proto) {
  proto.set_pass(EnumToProto<v1::Pass>(period.pass));
  proto.set_segment(period.segment);
  proto.set_module(period.module);
  proto.set_seconds(period.seconds);
  proto.set_peak_bytes(period.peak.total());
  WriteMemory(period.peak, *proto.mutable_peak_by_kind());
}

void WriteTime(const TimeByKind& time, v1::TimeByKind& proto) {
  proto.set_compute_seconds(time.compute_seconds);
  proto.set_recompute_seconds(time.recompute_seconds);
  proto.set_collective_seconds(time.collective_seconds);
  proto.set_parameter_traffic_seconds(time.parameter_traffic_seconds);
  proto.set_optimizer_seconds(time.optimizer_seconds);
  proto.set_offload_seconds(time.offload_seconds);
  proto.set_pipeline_seconds(time.pipeline_seconds);
  proto.set_launch_seconds(time.launch_seconds);
}

void WriteStageSummary(const StageSummary& stage, v1::StageSummary& proto) {
  proto.set_mesh(stage.mesh);
  proto.set_first_module(stage.first_module);
  proto.set_last_module(stage.last_module);
  proto.set_forward_seconds(stage.forward_seconds);
  proto.set_backward_seconds(stage.backward_seconds);
  proto.set_peak_bytes(stage.peak_bytes);
  proto.set_reserved_bytes(stage.reserved_bytes);
}

void WriteActivity(const Activity& activity, v1::Activity& proto) {
  proto.set_mesh(activity.mesh);
  proto.set_track(EnumToProto<v1::Track>(activity.track));
  proto.set_pass(EnumToProto<v1::Pass>(activity.pass));
  proto.set_stage(activity.stage);
  proto.set_micro_batch(activity.micro_batch);
  if (activity.segment) proto.set_segment(*activity.segment);
  proto.set_start_seconds(activity.start_seconds);
  proto.set_end_seconds(activity.end_seconds);
}

void WriteRunnerUp(const RunnerUp& runner_up, v1::RunnerUp& proto) {
  Assign(runner_up.arrangement.mesh, proto.mutable_mesh());
  proto.set_meshes(runner_up.arrangement.meshes);
  proto.set_interleave(runner_up.arrangement.interleave);
  proto.set_micro_batches(runner_up.arrangement.micro_batches);
  proto.set_step_seconds(runner_up.step_seconds);
  proto.set_peak_bytes(runner_up.peak_bytes);
  proto.set_reason(runner_up.reason);
  proto.set_fits(runner_up.fits);
  proto.set_unequal_rows(!runner_up.arrangement.row_shares.empty());
}

void WriteAdvice(const Advice& advice, v1::Advice& proto) {
  proto.set_change(advice.change);
  *proto.mutable_layout() = ToProto(advice.layout);
  proto.set_step_seconds(advice.step_seconds);
  proto.set_peak_bytes(advice.peak_bytes);
}

void WriteOrigins(const TimeByOrigin& time, double total_seconds, v1::TimeByOrigin& proto) {
  proto.set_measured_seconds(time.measured_seconds);
  proto.set_scaled_seconds(time.scaled_seconds);
  proto.set_extrapolated_seconds(time.extrapolated_seconds);
  proto.set_estimated_seconds(
      std::max(total_seconds - time.measured_seconds - time.scaled_seconds, 0.0));
}

void WriteRowShares(const Plan& plan, v1::Plan& proto) {
  for (const auto& [positions, rows] : plan.row_shares) {
    v1::RowShare& share = *proto.add_row_shares();
    share.set_positions(positions);
    share.set_rows(rows);
  }
  const auto write = [&](v1::Program& program) {
    program.mutable_schedule()->set_rows(plan.program.schedule.rows);
    *program.mutable_schedule()->mutable_row_shares() = proto.row_shares();
    for (v1::Input& input : *program.mutable_inputs()) {
      const auto given = std::ranges::find(plan.batch, input.argument(), &Input::argument);
      if (input.argument().empty() || given == plan.batch.end()) continue;
      Assign(given->type.shape, input.mutable_type()->mutable_shape());
      Assign(given->type.strides, input.mutable_type()->mutable_strides());
    }
  };
  write(*proto.mutable_program());
  if (proto.program().evaluation().has_schedule())
    write(*proto.mutable_program()->mutable_evaluation());
}

}  // namespace

v1::ByWork ToProto(const ByWork& values) {
  v1::ByWork proto;
  proto.set_products(values[ByWork::kProducts]);
  proto.set_attention(values[ByWork::kAttention]);
  proto.set_convolutions(values[ByWork::kConvolutions]);
  proto.set_memory(values[ByWork::kMemory]);
  proto.set_calls(values[ByWork::kCalls]);
  proto.set_traffic(values[ByWork::kTraffic]);
  return proto;
}

ByWork FromProto(const v1::ByWork& proto) {
  return {{proto.products(), proto.attention(), proto.convolutions(), proto.memory(), proto.calls(),
           proto.traffic()}};
}

ByWork ScalesOf(const v1::Refinement& refinement) {
  if (refinement.has_scales()) return FromProto(refinement.scales());
  ByWork scales = ByWork::All(refinement.device_scale());
  scales[ByWork::kTraffic] = refinement.link_scale();
  return scales;
}

v1::Plan ToProto(const Plan& plan, const PlanOptions& options) {
  const v1::PlanRequest request = ToProto(options);
  v1::Plan proto;
  proto.set_format_version(kFormatVersion);
  *proto.mutable_program() = ToProto(plan.program);
  if (!plan.row_shares.empty()) WriteRowShares(plan, proto);
  *proto.mutable_cluster() = request.custom_cluster();
  *proto.mutable_mesh() = proto.program().mesh();
  proto.set_optimizer(request.optimizer());
  proto.set_memory_budget(plan.memory_budget);
  proto.set_peak_bytes(plan.peak.total());
  proto.set_reserved_bytes(plan.reserved_bytes);
  Assign(plan.main_pool_bytes, proto.mutable_main_pool_bytes());
  WriteMemory(plan.peak, *proto.mutable_peak_by_kind());
  proto.set_step_seconds(plan.step.total());
  WriteTime(plan.step, *proto.mutable_step_by_kind());
  *proto.mutable_step_by_work() = ToProto(plan.step_by_work);
  WriteOrigins(plan.step_by_origin, plan.step.total(), *proto.mutable_step_by_origin());
  if (const double seconds = plan.step.total(); seconds > 0) {
    if (plan.tokens > 0) proto.set_tokens_per_second(plan.tokens / seconds);
    proto.set_mfu(plan.seconds_at_peak / options.cluster.devices() / seconds);
  }
  proto.set_host_seconds(plan.host_seconds);
  proto.set_launches(plan.launches);
  proto.set_gap(plan.gap);
  proto.set_least_step_seconds(plan.least_step_seconds);
  Assign(plan.warnings, proto.mutable_warnings());
  for (const Block& block : plan.blocks) WriteBlock(block, *proto.add_blocks());
  for (const NodePlan& node : plan.nodes) WriteNode(node, *proto.add_nodes());
  for (const Period& period : plan.timeline) WritePeriod(period, *proto.add_timeline());
  for (const Activity& each : plan.activities) WriteActivity(each, *proto.add_activities());
  proto.set_sequence(plan.sequence);
  proto.set_schedule(plan.schedule);
  proto.set_host_bytes(plan.host_bytes);
  proto.set_recompute_flop(plan.recompute_flop);
  proto.set_micro_batches(plan.program.schedule.micro_batches);
  for (const StageSummary& stage : plan.stages) WriteStageSummary(stage, *proto.add_stages());
  if (options.precision) *proto.mutable_precision() = request.custom_precision();
  Assign(plan.data_axes, proto.mutable_data_axes());
  for (const RunnerUp& each : plan.runners_up) WriteRunnerUp(each, *proto.add_runners_up());
  if (plan.layout) *proto.mutable_layout() = ToProto(*plan.layout);
  proto.set_target(request.target());
  proto.set_per_micro_batch(options.per_micro_batch);
  proto.set_compile(options.compile);
  proto.set_accumulate(options.accumulate);
  for (const auto& [name, is_taken, seconds] : plan.gains) {
    v1::Gain& gain = *proto.add_gains();
    gain.set_name(name);
    gain.set_taken(is_taken);
    gain.set_seconds(seconds);
  }
  for (const Parameter& parameter : plan.program.parameters) {
    const Input& input = parameter.input;
    const bool is_muons = options.optimizer.name == "muon" && input.is_hidden_matrix;
    if (is_muons && input.requires_grad) proto.add_muon_parameters(parameter.name);
  }
  proto.set_batch(options.batch);
  proto.set_seq(options.seq);
  proto.set_over_budget(plan.peak.total() > plan.memory_budget);
  if (plan.free_step_seconds) proto.set_free_step_seconds(*plan.free_step_seconds);
  if (plan.advice) WriteAdvice(*plan.advice, *proto.mutable_advice());
  return proto;
}

}  // namespace meshplan

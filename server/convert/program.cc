#include "absl/strings/str_cat.h"
#include "server/convert/convert.h"

namespace meshplan {
namespace {

v1::Split WriteRows(const RowSplit& rows, Symbols& symbols) {
  v1::Split proto = ToProto(rows.split);
  if (rows.size.varies()) proto.set_size(Intern(rows.size, symbols));
  return proto;
}

void WriteParameter(const Parameter& parameter, Symbols& symbols, v1::Parameter& proto) {
  *proto.mutable_input() = ToProto(parameter.input, parameter.name, symbols);
  proto.set_on_host(parameter.on_host);
  proto.set_gathers_fp8(parameter.gathers_fp8);
  for (const AxisPlacement& axis : parameter.placement) {
    v1::AxisPlacement& value = *proto.add_placement();
    v1::AxisPlacement& gradient = *proto.add_gradient_placement();
    if (axis.kind == AxisPlacement::kShard) {
      *value.mutable_split() = *gradient.mutable_split() = ToProto(axis.split);
    } else if (axis.kind == AxisPlacement::kBroadcast) {
      gradient.set_partial(true);
    }
  }
}

void WriteGroup(const ParameterGroup& group, v1::ParameterGroup& proto) {
  Assign(group.parameters, proto.mutable_parameters());
  Assign(group.storage.shard_axes, proto.mutable_shard_axes());
  Assign(group.storage.replicate_axes, proto.mutable_replicate_axes());
  proto.set_shard_dim(group.storage.shard_dim);
  proto.set_gather(EnumToProto<v1::Gather>(group.storage.gather));
  proto.set_reduce_per_micro_batch(group.storage.reduces_each);
  if (group.compute_dtype) proto.set_compute_dtype(group.compute_dtype->name());
  if (group.reduce_dtype) proto.set_reduce_dtype(group.reduce_dtype->name());
}

void WriteSegment(const Segment& segment, v1::Segment& proto) {
  proto.set_graph(segment.graph);
  Assign(segment.inputs, proto.mutable_inputs());
  Assign(segment.outputs, proto.mutable_outputs());
  Assign(segment.groups, proto.mutable_groups());
  Assign(segment.deferred, proto.mutable_deferred());
}

// The message counts segments from the stage's first.
void WriteRegion(const Program& program, const Region& region, int first, v1::Region& proto) {
  proto.set_begin(region.begin - first);
  proto.set_end(region.end - first);
  for (int index = region.begin; index < region.end; ++index) {
    for (NodeId node : program.segments[index].keep) {
      v1::NodeIndex& kept = *proto.add_keep();
      kept.set_segment(index - first);
      kept.set_node(node);
    }
  }
  if (region.offload) *proto.mutable_offload() = proto.keep();
}

void WriteStage(const Program& program, const Stage& stage, v1::Stage& proto) {
  Assign(stage.shared_groups, proto.mutable_groups());
  if (stage.prologue) WriteSegment(*stage.prologue, *proto.mutable_prologue());
  for (int index = stage.begin; index < stage.end; ++index) {
    WriteSegment(program.segments[index], *proto.add_segments());
  }
  for (const Region& region : program.regions) {
    if (region.begin < stage.begin || region.begin >= stage.end) continue;
    if (region.recompute) WriteRegion(program, region, stage.begin, *proto.add_regions());
    if (!region.offload) continue;
    v1::Span& span = *proto.add_offloads();
    span.set_begin(region.begin - stage.begin);
    span.set_end(region.end - stage.begin);
  }
}

void WriteSchedule(const Schedule& schedule, Symbols& symbols, v1::Schedule& proto) {
  const auto& [micro_batches, meshes, splits, actions, rows, folds] = schedule;
  proto.set_micro_batches(micro_batches);
  proto.set_meshes(meshes);
  for (const auto& [name, split] : splits)
    (*proto.mutable_splits())[name] = WriteRows(split, symbols);
  for (const Actions& of_mesh : actions) {
    v1::ActionList& list = *proto.add_actions();
    for (const Action& action : of_mesh) {
      v1::Action& entry = *list.add_actions();
      entry.set_kind(EnumToProto<v1::ActionKind>(action.kind));
      entry.set_stage(action.stage);
      entry.set_micro_batch(action.micro_batch);
    }
  }
  proto.set_rows(rows);
  proto.set_folds(folds);
}

}  // namespace

v1::Program ToProto(const Program& program) {
  v1::Program proto;
  Symbols symbols = program.symbols ? *program.symbols : Symbols();
  proto.set_format_version(kFormatVersion);
  for (int index = 0; index < program.mesh.size(); ++index) {
    v1::MeshAxis& axis = *proto.mutable_mesh()->add_axes();
    axis.set_name(absl::StrCat("axis", index));
    axis.set_size(program.mesh[index]);
  }
  for (const auto& [name, input, placement] : program.inputs) {
    v1::Input& added = *proto.add_inputs() = ToProto(input, name, symbols);
    Assign(AxesOf(placement, AxisPlacement::kShard), added.mutable_row_axes());
  }
  for (const FixedArgument& fixed : program.fixed_arguments) {
    *proto.add_fixed_arguments() = ToProto(fixed);
  }
  for (const Parameter& each : program.parameters)
    WriteParameter(each, symbols, *proto.add_parameters());
  for (const ParameterGroup& group : program.groups) WriteGroup(group, *proto.add_groups());
  for (const Graph& graph : program.graphs) *proto.add_graphs() = ToProto(graph, symbols);
  WriteSegment(program.prologue, *proto.mutable_prologue());
  for (const Stage& stage : program.stages) WriteStage(program, stage, *proto.add_stages());
  WriteSchedule(program.schedule, symbols, *proto.mutable_schedule());
  proto.set_loss(program.loss);
  if (program.prefetch_depth > 1) proto.set_prefetch_depth(program.prefetch_depth);
  proto.set_overlaps_offload(program.overlaps_offload);
  for (const auto& [name, value, rows, is_update] : program.outputs) {
    v1::Output& output = *proto.add_outputs();
    output.set_name(name);
    output.set_value(value);
    output.set_is_update(is_update);
    if (rows) *output.mutable_rows() = WriteRows(*rows, symbols);
  }
  for (const Symbol& symbol : symbols) *proto.add_sizes() = ToProto(symbol);
  if (program.evaluation) {
    *proto.mutable_evaluation() =
        program.evaluation->stages.empty() ? v1::Program() : ToProto(*program.evaluation);
  }
  return proto;
}

}  // namespace meshplan

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/base/status.h"
#include "core/base/units.h"
#include "core/cluster/parse.h"
#include "core/cluster/parts.h"
#include "core/cluster/validate.h"
#include "core/planner/planner.h"
#include "core/program/schedules.h"
#include "server/convert/convert.h"

namespace meshplan {
namespace {

// In the order of their enums.
constexpr std::array<std::string_view, 2> kDeviceTypes = {"cpu", "cuda"};
constexpr std::array<std::string_view, 3> kTargets = {"torchtitan", "megatron", "deepspeed"};
constexpr std::array<std::string_view, 4> kAttentions = {"pytorch", "flash", "flash_2023",
                                                         "unfused"};

// The index of `text` in `names`. An empty text gives `fallback`, if there is one.
template <typename Enum>
absl::StatusOr<Enum> ReadChoice(std::string_view field, std::string_view text,
                                absl::Span<const std::string_view> names,
                                std::optional<Enum> fallback = std::nullopt) {
  if (text.empty() && fallback) return *fallback;
  const auto found =
      std::ranges::find(names, absl::AsciiStrToLower(absl::StripAsciiWhitespace(text)));
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  return Invalid(field, " is ", Quoted(text), ", but must be one of ", absl::StrJoin(names, ", "));
}

absl::StatusOr<Optimizer> ReadOptimizer(std::string_view text) {
  std::vector<std::string_view> names;
  for (const Optimizer& optimizer : Optimizers()) names.push_back(optimizer.name);
  ASSIGN_OR_RETURN(const int index, ReadChoice<int>("optimizer", text, names, 0));
  return Optimizers()[index];
}

// Leaves `value` as it is if the message does not set it.
template <typename Value>
void Override(const Value& given, Value& value) {
  if (given != Value()) value = given;
}

void ReadLink(const v1::Link& proto, Link& link) {
  Override(proto.bytes_per_second(), link.bytes_per_second);
  Override(proto.latency_seconds(), link.latency_seconds);
  link.measured_by = proto.measured_by();
}

absl::Status ReadDevice(const v1::Device& proto, bool has_preset, Device& device) {
  if (!has_preset || !proto.type().empty()) {
    ASSIGN_OR_RETURN(device.type,
                     ReadChoice<DeviceType>("cluster.device.type", proto.type(), kDeviceTypes));
  }
  Override(proto.name(), device.name);
  Override(proto.memory_bytes(), device.memory_bytes);
  Override(proto.memory_bytes_per_second(), device.memory_bytes_per_second);
  Override(proto.half_flop_per_second(), device.half_flop_per_second);
  Override(proto.float_flop_per_second(), device.float_flop_per_second);
  Override(proto.matmul_efficiency(), device.matmul_efficiency);
  Override(proto.multiprocessors(), device.multiprocessors);
  Override(proto.attention_efficiency(), device.attention_efficiency);
  Override(proto.emulates_bfloat16(), device.emulates_bfloat16);
  Override(proto.context_bytes(), device.context_bytes);
  Override(proto.blas_workspace_bytes(), device.blas_workspace_bytes);
  Override(proto.fp8_flop_per_second(), device.fp8_flop_per_second);
  Override(proto.tf32_flop_per_second(), device.tf32_flop_per_second);
  Override(proto.tf32_matmul(), device.tf32_matmul);
  Override(proto.memory_efficiency(), device.memory_efficiency);
  Override(proto.efficiency_table(), device.efficiency_table);
  Override(proto.cudnn_attention(), device.cudnn_attention);
  Override(proto.host_call_seconds(), device.host_call_seconds);
  return absl::OkStatus();
}

absl::StatusOr<Cluster> ReadNodes(const v1::Cluster& proto) {
  Cluster cluster;
  if (!proto.preset().empty()) {
    ASSIGN_OR_RETURN(cluster, PresetCluster("cluster", proto.preset()));
  }
  RETURN_IF_ERROR(ReadDevice(proto.device(), !proto.preset().empty(), cluster.device));
  cluster.nodes = proto.nodes();
  cluster.devices_per_node = proto.devices_per_node();
  ReadLink(proto.intra_node(), cluster.intra_node);
  ReadLink(proto.inter_node(), cluster.inter_node);
  ReadLink(proto.host(), cluster.host);
  cluster.host_memory_bytes = proto.host_memory_bytes();
  Override(proto.slowdown(), cluster.device.slowdown);
  return cluster;
}

absl::StatusOr<Cluster> ReadCluster(const v1::PlanRequest& request) {
  if (!request.has_custom_cluster()) {
    if (request.has_cluster()) return ParseCluster(request.cluster());
    return Invalid("cluster is missing; give one such as h100-80gb:8x8");
  }
  const v1::Cluster& proto = request.custom_cluster();
  if (proto.parts().empty()) return ReadNodes(proto);
  RETURN_IF_ERROR(CheckLimit("the number of cluster.parts", proto.parts_size(), kMaxParts));
  std::vector<Cluster> parts;
  for (const v1::Cluster& part : proto.parts()) {
    const std::string place = absl::StrCat("cluster.parts[", parts.size(), "]: ");
    if (!part.parts().empty()) return Invalid(place, "a part cannot have parts");
    ASSIGN_OR_RETURN(parts.emplace_back(), ReadNodes(part), place);
    RETURN_IF_ERROR(ValidateCluster(parts.back()), place);
  }
  return Joined(std::move(parts));
}

// By PyTorch's name, or by the short one of training stacks.
absl::StatusOr<DType> ReadFloat(std::string_view field, std::string_view text) {
  constexpr std::array<std::string_view, 6> kNames = {"float32", "bfloat16", "float16",
                                                      "fp32",    "bf16",     "fp16"};
  ASSIGN_OR_RETURN(const int index,
                   ReadChoice<int>(field, absl::StripPrefix(text, "torch."), kNames));
  return std::array{DType::kFloat32, DType::kBFloat16, DType::kFloat16}[index % 3];
}

absl::StatusOr<std::optional<Precision>> ReadPrecision(const v1::PlanRequest& request) {
  if (!request.precision().empty()) {
    ASSIGN_OR_RETURN(const int choice,
                     ReadChoice<int>("precision", request.precision(), {"bf16-mixed", "fp8"}));
    return Precision{DType::kBFloat16, DType::kFloat32, DType::kFloat32, choice == 1};
  }
  if (!request.has_custom_precision()) return std::nullopt;
  const v1::Precision& proto = request.custom_precision();
  Precision precision;
  ASSIGN_OR_RETURN(precision.compute, ReadFloat("precision.compute_dtype", proto.compute_dtype()));
  if (!proto.master_dtype().empty()) {
    ASSIGN_OR_RETURN(precision.master, ReadFloat("precision.master_dtype", proto.master_dtype()));
  }
  precision.fp8_products = proto.fp8_products();
  if (precision.fp8_products && precision.compute != DType::kBFloat16) {
    return Invalid("precision.fp8_products needs the compute_dtype bfloat16");
  }
  precision.reduce = precision.master;
  if (!proto.reduce_dtype().empty()) {
    ASSIGN_OR_RETURN(precision.reduce, ReadFloat("precision.reduce_dtype", proto.reduce_dtype()));
  }
  return precision;
}

// `ValidateOptions` checks its numbers.
absl::StatusOr<StandardLayout> ReadLayout(const v1::StandardLayout& proto) {
  StandardLayout layout{.zero = proto.zero(),
                        .expert_tp = proto.expert_tp(),
                        .micro_batch = proto.micro_batch(),
                        .sequence_parallel = proto.sequence_parallel()};
  Override(proto.dp(), layout.dp);
  Override(proto.fsdp(), layout.fsdp);
  Override(proto.tp(), layout.tp);
  Override(proto.cp(), layout.cp);
  Override(proto.pp(), layout.pp);
  Override(proto.ep(), layout.ep);
  Override(proto.interleave(), layout.interleave);
  ASSIGN_OR_RETURN(layout.recompute,
                   ReadChoice("layout.recompute", proto.recompute(),
                              StandardLayout::kRecomputeNames, std::optional(layout.recompute)));
  ASSIGN_OR_RETURN(layout.kernels.attention,
                   ReadChoice("layout.attention", proto.attention(), kAttentions,
                              std::optional(layout.kernels.attention)));
  layout.kernels.fused = proto.fused();
  layout.kernels.deep_ep = proto.deep_ep();
  layout.kernels.overlap_micro_batches = proto.overlap_micro_batches();
  layout.chunked_loss = proto.chunked_loss();
  layout.overlap = proto.overlap();
  if (!proto.reduce_dtype().empty()) {
    ASSIGN_OR_RETURN(layout.reduce_dtype, ReadFloat("layout.reduce_dtype", proto.reduce_dtype()));
  }
  return layout;
}

absl::StatusOr<Pin> ReadPin(const v1::Pin& proto) {
  if (!v1::Storage_IsValid(proto.storage())) return Invalid("storage is unknown");
  if (!v1::KeepMode_IsValid(proto.keep())) return Invalid("keep is unknown");
  if (proto.keep() == v1::KEEP_MODE_SOME) return Invalid("keep cannot be KEEP_MODE_SOME");
  Pin pin{.pattern = proto.pattern(),
          .placement = proto.placement(),
          .input = proto.input(),
          .queries = proto.queries()};
  pin.on_host = proto.storage() == v1::STORAGE_HOST;
  if (proto.storage() != v1::STORAGE_UNSPECIFIED && !pin.on_host) {
    pin.sharded = proto.storage() == v1::STORAGE_SHARDED;
  }
  if (proto.keep() != v1::KEEP_MODE_UNSPECIFIED) pin.keep = static_cast<KeepMode>(proto.keep() - 1);
  if (proto.has_offload()) pin.offload = proto.offload();
  return pin;
}

// `ValidateOptions` checks its numbers.
absl::StatusOr<Residence> ReadResidence(const v1::Residence& proto) {
  Residence residence{.has_new_autocast = proto.has_new_autocast(), .folds = proto.folds()};
  Override(proto.meshes(), residence.meshes);
  Override(proto.interleave(), residence.interleave);
  for (const v1::ResidentParameter& given : proto.parameters()) {
    ResidentParameter& parameter = residence.parameters[given.name()] = {
        .shard_axes = {given.shard_axes().begin(), given.shard_axes().end()},
        .replicate_axes = {given.replicate_axes().begin(), given.replicate_axes().end()},
        .shard_dim = given.shard_dim(),
        .meshes = {given.meshes().begin(), given.meshes().end()},
        .stored_bytes = given.stored_bytes(),
        .was_trained = given.was_trained(),
        .on_host = given.on_host()};
    for (const v1::AxisPlacement& axis : given.placement()) {
      parameter.splits.push_back(
          axis.has_split() ? std::optional(Split{axis.split().dim(), axis.split().blocks()})
                           : std::nullopt);
    }
    ASSIGN_OR_RETURN(parameter.dtype, ReadDType("dtype", given.dtype()), "residence: parameter ",
                     Quoted(given.name()), ": ");
  }
  return residence;
}

void WriteResidence(const Residence& residence, v1::Residence& proto) {
  proto.set_has_new_autocast(residence.has_new_autocast);
  proto.set_folds(residence.folds);
  proto.set_meshes(residence.meshes);
  proto.set_interleave(residence.interleave);
  for (const auto& [name, parameter] : residence.parameters) {
    v1::ResidentParameter& entry = *proto.add_parameters();
    entry.set_name(name);
    for (const std::optional<Split>& split : parameter.splits) {
      v1::AxisPlacement& axis = *entry.add_placement();
      if (split) *axis.mutable_split() = ToProto(*split);
    }
    Assign(parameter.shard_axes, entry.mutable_shard_axes());
    Assign(parameter.replicate_axes, entry.mutable_replicate_axes());
    entry.set_shard_dim(parameter.shard_dim);
    Assign(parameter.meshes, entry.mutable_meshes());
    entry.set_dtype(parameter.dtype.name());
    entry.set_stored_bytes(parameter.stored_bytes);
    entry.set_was_trained(parameter.was_trained);
    entry.set_on_host(parameter.on_host);
  }
}

void WriteLink(const Link& link, v1::Link& proto) {
  proto.set_bytes_per_second(link.bytes_per_second);
  proto.set_latency_seconds(link.latency_seconds);
  proto.set_measured_by(link.measured_by);
}

void WriteCluster(const Cluster& cluster, v1::Cluster& proto) {
  for (const Cluster& part : cluster.parts) WriteCluster(part, *proto.add_parts());
  v1::Device& device = *proto.mutable_device();
  device.set_name(cluster.device.name);
  device.set_type(kDeviceTypes[static_cast<int>(cluster.device.type)]);
  device.set_memory_bytes(cluster.device.memory_bytes);
  device.set_memory_bytes_per_second(cluster.device.memory_bytes_per_second);
  device.set_half_flop_per_second(cluster.device.half_flop_per_second);
  device.set_float_flop_per_second(cluster.device.float_flop_per_second);
  device.set_matmul_efficiency(cluster.device.matmul_efficiency);
  device.set_multiprocessors(cluster.device.multiprocessors);
  device.set_attention_efficiency(cluster.device.attention_efficiency);
  device.set_emulates_bfloat16(cluster.device.emulates_bfloat16);
  device.set_context_bytes(cluster.device.context_bytes);
  device.set_blas_workspace_bytes(cluster.device.blas_workspace_bytes);
  device.set_fp8_flop_per_second(cluster.device.fp8_flop_per_second);
  device.set_tf32_flop_per_second(cluster.device.tf32_flop_per_second);
  device.set_tf32_matmul(cluster.device.tf32_matmul);
  device.set_memory_efficiency(cluster.device.memory_efficiency);
  device.set_efficiency_table(cluster.device.efficiency_table);
  device.set_cudnn_attention(cluster.device.cudnn_attention);
  device.set_host_call_seconds(cluster.device.host_call_seconds);
  if (cluster.device.slowdown != 1) proto.set_slowdown(cluster.device.slowdown);
  proto.set_nodes(cluster.nodes);
  proto.set_devices_per_node(cluster.devices_per_node);
  WriteLink(cluster.intra_node, *proto.mutable_intra_node());
  WriteLink(cluster.inter_node, *proto.mutable_inter_node());
  WriteLink(cluster.host, *proto.mutable_host());
  proto.set_host_memory_bytes(cluster.host_memory_bytes);
}

void WritePrecision(const Precision& precision, v1::Precision& proto) {
  proto.set_compute_dtype(precision.compute.name());
  proto.set_master_dtype(precision.master.name());
  proto.set_reduce_dtype(precision.reduce.name());
  proto.set_fp8_products(precision.fp8_products);
}

void WritePin(const Pin& pin, v1::Pin& proto) {
  proto.set_pattern(pin.pattern);
  proto.set_placement(pin.placement);
  proto.set_input(pin.input);
  proto.set_queries(pin.queries);
  if (pin.sharded) proto.set_storage(*pin.sharded ? v1::STORAGE_SHARDED : v1::STORAGE_REPLICATED);
  if (pin.on_host) proto.set_storage(v1::STORAGE_HOST);
  if (pin.keep) proto.set_keep(EnumToProto<v1::KeepMode>(*pin.keep));
  if (pin.offload) proto.set_offload(*pin.offload);
}

}  // namespace

absl::StatusOr<PlanOptions> FromProto(const v1::PlanRequest& proto) {
  PlanOptions options;
  ASSIGN_OR_RETURN(options.cluster, ReadCluster(proto));
  if (!proto.host_memory().empty()) {
    ASSIGN_OR_RETURN(options.cluster.host_memory_bytes, ParseBytes(proto.host_memory()),
                     "host_memory: ");
  }
  options.mesh.assign(proto.mesh().begin(), proto.mesh().end());
  if (proto.has_memory_budget_bytes()) options.memory_budget = proto.memory_budget_bytes();
  if (proto.has_memory_budget()) {
    ASSIGN_OR_RETURN(options.memory_budget, ParseBytes(proto.memory_budget()), "memory_budget: ");
  }
  ASSIGN_OR_RETURN(options.optimizer, ReadOptimizer(proto.optimizer()));
  options.micro_batches = proto.micro_batches();
  options.per_micro_batch = proto.per_micro_batch();
  options.compile = proto.compile();
  options.accumulate = proto.accumulate();
  options.batch = proto.batch();
  options.seq = proto.seq();
  if (!proto.schedule().empty()) {
    ASSIGN_OR_RETURN(options.schedule, FindSchedule(proto.schedule()));
  }
  if (proto.has_residence()) {
    ASSIGN_OR_RETURN(options.residence, ReadResidence(proto.residence()));
  }
  ASSIGN_OR_RETURN(options.precision, ReadPrecision(proto));
  if (!proto.target().empty()) {
    ASSIGN_OR_RETURN(options.target, ReadChoice<Target>("target", proto.target(), kTargets));
  }
  if (proto.has_layout()) {
    ASSIGN_OR_RETURN(options.layout, ReadLayout(proto.layout()));
    options.advise = !proto.skip_advice();
  }
  for (const v1::Pin& pin : proto.pins()) {
    ASSIGN_OR_RETURN(options.pins.emplace_back(), ReadPin(pin), "pin ", Quoted(pin.pattern()),
                     ": ");
  }
  if (proto.time_limit() > 0) {
    options.time_limit = std::max(absl::Seconds(proto.time_limit()), absl::Nanoseconds(1));
  } else if (proto.time_limit() != 0) {
    return Invalid("time_limit is ", proto.time_limit(), ", but must be a positive number");
  }
  RETURN_IF_ERROR(ValidateOptions(options));
  return options;
}

v1::PlanRequest ToProto(const PlanOptions& options) {
  v1::PlanRequest proto;
  WriteCluster(options.cluster, *proto.mutable_custom_cluster());
  Assign(options.mesh, proto.mutable_mesh());
  if (options.memory_budget) proto.set_memory_budget_bytes(*options.memory_budget);
  proto.set_optimizer(options.optimizer.name);
  proto.set_micro_batches(options.micro_batches);
  proto.set_per_micro_batch(options.per_micro_batch);
  proto.set_compile(options.compile);
  proto.set_accumulate(options.accumulate);
  proto.set_batch(options.batch);
  proto.set_seq(options.seq);
  if (options.schedule != nullptr) proto.set_schedule(options.schedule->name);
  if (options.residence) WriteResidence(*options.residence, *proto.mutable_residence());
  if (options.precision) WritePrecision(*options.precision, *proto.mutable_custom_precision());
  if (options.target) proto.set_target(kTargets[static_cast<int>(*options.target)]);
  if (options.layout) *proto.mutable_layout() = ToProto(*options.layout);
  proto.set_skip_advice(!options.advise);
  for (const Pin& pin : options.pins) WritePin(pin, *proto.add_pins());
  if (options.time_limit != absl::InfiniteDuration()) {
    proto.set_time_limit(absl::ToDoubleSeconds(options.time_limit));
  }
  return proto;
}

v1::StandardLayout ToProto(const StandardLayout& layout) {
  v1::StandardLayout proto;
  proto.set_dp(layout.dp);
  proto.set_fsdp(layout.fsdp);
  proto.set_zero(layout.zero);
  proto.set_tp(layout.tp);
  proto.set_cp(layout.cp);
  proto.set_pp(layout.pp);
  proto.set_micro_batch(layout.micro_batch);
  proto.set_interleave(layout.interleave);
  proto.set_sequence_parallel(layout.sequence_parallel);
  proto.set_recompute(StandardLayout::kRecomputeNames[static_cast<int>(layout.recompute)]);
  proto.set_attention(kAttentions[static_cast<int>(layout.kernels.attention)]);
  proto.set_fused(layout.kernels.fused);
  proto.set_deep_ep(layout.kernels.deep_ep);
  proto.set_overlap_micro_batches(layout.kernels.overlap_micro_batches);
  proto.set_chunked_loss(layout.chunked_loss);
  proto.set_overlap(layout.overlap);
  if (layout.ep > 1) proto.set_ep(layout.ep);
  proto.set_expert_tp(layout.expert_tp);
  if (layout.reduce_dtype) proto.set_reduce_dtype(layout.reduce_dtype->name());
  return proto;
}

}  // namespace meshplan

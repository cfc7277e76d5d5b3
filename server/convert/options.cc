#include <algorithm>
#include <array>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "core/cluster/units.h"
#include "core/graph/status.h"
#include "core/planner/planner.h"
#include "server/convert/convert.h"

namespace meshplan {
namespace {

// In the order of their enums.
constexpr std::array<std::string_view, 3> kOptimizers = {"adamw", "sgd", "none"};
constexpr std::array<std::string_view, 2> kDeviceTypes = {"cpu", "cuda"};

// The API's enum is the core's, after an unspecified value.
static_assert(static_cast<int>(KeepMode::kSome) + 1 == v1::KeepMode_MAX);

template <typename Enum>
absl::StatusOr<Enum> ReadChoice(std::string_view field, std::string_view text,
                                absl::Span<const std::string_view> names) {
  const auto found =
      std::ranges::find(names, absl::AsciiStrToLower(absl::StripAsciiWhitespace(text)));
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  return Invalid(field, " is ", Quoted(text), ", but must be one of ", absl::StrJoin(names, ", "));
}

Link ReadLink(const v1::Link& proto) { return {proto.bytes_per_second(), proto.latency_seconds()}; }

absl::StatusOr<Cluster> ReadCluster(const v1::PlanRequest& request) {
  if (!request.has_custom_cluster()) {
    if (request.has_cluster()) return ParseCluster(request.cluster());
    return Invalid("cluster is missing; give one such as h100-80gb:8x8");
  }
  const v1::Cluster& proto = request.custom_cluster();
  const v1::Device& given = proto.device();
  Device device{.name = given.name(),
                .memory_bytes = given.memory_bytes(),
                .memory_bytes_per_second = given.memory_bytes_per_second(),
                .half_flop_per_second = given.half_flop_per_second(),
                .float_flop_per_second = given.float_flop_per_second()};
  ASSIGN_OR_RETURN(device.type,
                   ReadChoice<DeviceType>("cluster.device.type", given.type(), kDeviceTypes));
  if (given.matmul_efficiency() != 0) device.matmul_efficiency = given.matmul_efficiency();
  if (given.multiprocessors() != 0) device.multiprocessors = given.multiprocessors();
  return Cluster{device,
                 proto.nodes(),
                 proto.devices_per_node(),
                 ReadLink(proto.intra_node()),
                 ReadLink(proto.inter_node()),
                 ReadLink(proto.host()),
                 proto.host_memory_bytes()};
}

absl::StatusOr<Pin> ReadPin(const v1::Pin& proto) {
  if (!v1::Storage_IsValid(proto.storage())) return Invalid("storage is unknown");
  if (!v1::KeepMode_IsValid(proto.keep())) return Invalid("keep is unknown");
  if (proto.keep() == v1::KEEP_MODE_SOME) return Invalid("keep cannot be KEEP_MODE_SOME");
  Pin pin{.pattern = proto.pattern(),
          .placement = proto.placement(),
          .input = proto.input(),
          .queries = proto.queries()};
  if (proto.storage() != v1::STORAGE_UNSPECIFIED) {
    pin.sharded = proto.storage() == v1::STORAGE_SHARDED;
  }
  if (proto.keep() != v1::KEEP_MODE_UNSPECIFIED) pin.keep = static_cast<KeepMode>(proto.keep() - 1);
  if (proto.has_offload()) pin.offload = proto.offload();
  return pin;
}

void WriteLink(const Link& link, v1::Link& proto) {
  proto.set_bytes_per_second(link.bytes_per_second);
  proto.set_latency_seconds(link.latency_seconds);
}

void WriteCluster(const Cluster& cluster, v1::Cluster& proto) {
  v1::Device& device = *proto.mutable_device();
  device.set_name(cluster.device.name);
  device.set_type(kDeviceTypes[static_cast<int>(cluster.device.type)]);
  device.set_memory_bytes(cluster.device.memory_bytes);
  device.set_memory_bytes_per_second(cluster.device.memory_bytes_per_second);
  device.set_half_flop_per_second(cluster.device.half_flop_per_second);
  device.set_float_flop_per_second(cluster.device.float_flop_per_second);
  device.set_matmul_efficiency(cluster.device.matmul_efficiency);
  device.set_multiprocessors(cluster.device.multiprocessors);
  proto.set_nodes(cluster.nodes);
  proto.set_devices_per_node(cluster.devices_per_node);
  WriteLink(cluster.intra_node, *proto.mutable_intra_node());
  WriteLink(cluster.inter_node, *proto.mutable_inter_node());
  WriteLink(cluster.host, *proto.mutable_host());
  proto.set_host_memory_bytes(cluster.host_memory_bytes);
}

void WritePin(const Pin& pin, v1::Pin& proto) {
  proto.set_pattern(pin.pattern);
  proto.set_placement(pin.placement);
  proto.set_input(pin.input);
  proto.set_queries(pin.queries);
  if (pin.sharded) proto.set_storage(*pin.sharded ? v1::STORAGE_SHARDED : v1::STORAGE_REPLICATED);
  if (pin.keep) proto.set_keep(ToProto(*pin.keep));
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
  if (!proto.optimizer().empty()) {
    ASSIGN_OR_RETURN(options.optimizer,
                     ReadChoice<Optimizer>("optimizer", proto.optimizer(), kOptimizers));
  }
  if (proto.micro_batches() != 0 && proto.micro_batches() != 1) {
    return Invalid("micro_batches is ", proto.micro_batches(), ", but only 1 is supported");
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
  proto.set_optimizer(kOptimizers[static_cast<int>(options.optimizer)]);
  for (const Pin& pin : options.pins) WritePin(pin, *proto.add_pins());
  if (options.time_limit != absl::InfiniteDuration()) {
    proto.set_time_limit(absl::ToDoubleSeconds(options.time_limit));
  }
  return proto;
}

v1::KeepMode ToProto(KeepMode keep) {
  return static_cast<v1::KeepMode>(static_cast<int>(keep) + 1);
}

}  // namespace meshplan

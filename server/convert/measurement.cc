#include <algorithm>

#include "core/base/status.h"
#include "server/convert/convert.h"

namespace meshplan {
namespace {

// Far beyond any device, and small enough for sums over a graph.
constexpr int64_t kMaxBytes = int64_t{1} << 44;
constexpr double kMaxSeconds = 1e6;

bool IsSize(int64_t bytes) { return bytes >= 0 && bytes <= kMaxBytes; }

absl::StatusOr<PassMeasurement> ReadPass(const worker::PassMeasurement& proto) {
  if (proto.seconds() >= 0 && proto.seconds() <= kMaxSeconds && IsSize(proto.made_bytes()) &&
      IsSize(proto.workspace_bytes())) {
    return PassMeasurement{proto.seconds(), proto.made_bytes(), proto.workspace_bytes()};
  }
  return Invalid("a measured time or size is out of range");
}

void WritePass(const PassMeasurement& pass, worker::PassMeasurement& proto) {
  proto.set_seconds(pass.seconds);
  proto.set_made_bytes(pass.made_bytes);
  proto.set_workspace_bytes(pass.workspace_bytes);
}

}  // namespace

absl::StatusOr<Graph> ReadCall(const v1::Graph& proto) {
  if (proto.nodes_size() != 1 || proto.nodes(0).has_rule()) {
    return Invalid("a call must have one node, without a rule");
  }
  return FromProto(proto, GraphLimits::None());
}

absl::StatusOr<Measurement> FromProto(const worker::Measurement& proto) {
  Measurement measurement{.saved = {proto.saved().begin(), proto.saved().end()},
                          .internal_bytes = proto.internal_bytes()};
  ASSIGN_OR_RETURN(measurement.call, ReadCall(proto.call()));
  ASSIGN_OR_RETURN(measurement.forward, ReadPass(proto.forward()));
  ASSIGN_OR_RETURN(measurement.backward, ReadPass(proto.backward()));
  const auto is_value = [&](ValueId id) {
    return id >= 0 && id < measurement.call.value_names.size();
  };
  if (!IsSize(measurement.internal_bytes) || !std::ranges::all_of(measurement.saved, is_value)) {
    return Invalid("what a measured call saved is out of range");
  }
  return measurement;
}

worker::Measurement ToProto(const Measurement& measurement) {
  worker::Measurement proto;
  WritePass(measurement.forward, *proto.mutable_forward());
  WritePass(measurement.backward, *proto.mutable_backward());
  Assign(measurement.saved, proto.mutable_saved());
  proto.set_internal_bytes(measurement.internal_bytes);
  return proto;
}

}  // namespace meshplan

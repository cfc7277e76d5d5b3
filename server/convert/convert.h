// Between the API's messages and the core's structs. `FromProto` validates, and its errors name the
// field or node. Messages that mean the same become equal by a trip through both directions.

#ifndef MESHPLAN_SERVER_CONVERT_CONVERT_H_
#define MESHPLAN_SERVER_CONVERT_CONVERT_H_

#include <array>

#include "absl/status/statusor.h"
#include "core/graph/graph.h"
#include "core/graph/validate.h"
#include "core/plan/plan.h"
#include "core/program/program.h"
#include "core/runner/measurement.h"
#include "core/runner/meta_info.h"
#include "meshplan/v1/planner.pb.h"
#include "server/worker/worker.pb.h"

namespace meshplan {

// Of graphs, programs and plans.
inline constexpr int kFormatVersion = 4;

// In the order of Argument::MemoryFormat.
inline constexpr std::array<std::string_view, 4> kMemoryFormats = {
    "contiguous_format", "preserve_format", "channels_last", "channels_last_3d"};

// A request's graph, so without collectives and seeding.
absl::StatusOr<Graph> FromProto(const v1::Graph& proto, const GraphLimits& limits);
v1::Graph ToProto(const Graph& graph);

// All of a request but its graph, view and `measure`. No time limit is an infinite one.
absl::StatusOr<PlanOptions> FromProto(const v1::PlanRequest& proto);
v1::PlanRequest ToProto(const PlanOptions& options);

v1::Analysis ToProto(const Analysis& analysis);
v1::Program ToProto(const Program& program);
// Without the id, the graph and its fingerprint.
v1::Plan ToProto(const Plan& plan, const PlanOptions& options);

// A graph of one node that has no rule.
absl::StatusOr<Graph> ReadCall(const v1::Graph& proto);
absl::StatusOr<Measurement> FromProto(const worker::Measurement& proto);
worker::Measurement ToProto(const Measurement& measurement);  // Without its call.

// The parts that several messages have.
v1::TensorType ToProto(const TensorType& type);
// These add the sizes that they name to `symbols`.
v1::Input ToProto(const Input& input, const std::string& name, Symbols& symbols);
v1::Graph ToProto(const Graph& graph, Symbols& symbols);  // Without a list of sizes of its own.
v1::Size ToProto(const Symbol& symbol);
v1::FixedArgument ToProto(const FixedArgument& argument);
absl::StatusOr<DType> ReadDType(std::string_view field, std::string_view name);
v1::Split ToProto(const Split& split);
v1::StandardLayout ToProto(const StandardLayout& layout);
v1::ByWork ToProto(const ByWork& values);
ByWork FromProto(const v1::ByWork& proto);
ByWork ScalesOf(const v1::Refinement& refinement);

// Each enum of the API is the core's, after an unspecified value.
template <typename ProtoEnum, typename Enum>
constexpr ProtoEnum EnumToProto(Enum value) {
  return static_cast<ProtoEnum>(static_cast<int>(value) + 1);
}
static_assert(EnumToProto<v1::CollectiveKind>(CollectiveKind::kOmit) == v1::CollectiveKind_MAX);
static_assert(EnumToProto<v1::SizeOp>(Symbol::kParts) == v1::SizeOp_MAX);
static_assert(EnumToProto<v1::InputKind>(InputKind::kConstant) == v1::InputKind_MAX);
static_assert(EnumToProto<v1::KeepMode>(KeepMode::kSome) == v1::KeepMode_MAX);
static_assert(EnumToProto<v1::Origin>(Origin::kMeasured) == v1::Origin_MAX);

// Copies numbers or strings into a repeated field.
template <typename Range, typename Field>
void Assign(const Range& range, Field* field) {
  field->Assign(range.begin(), range.end());
}

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_CONVERT_CONVERT_H_

#include "server/front/results.h"

#include <utility>

#include "absl/log/log.h"
#include "core/graph/status.h"
#include "server/rpc/sha256.h"

namespace meshplan {
namespace {

constexpr std::string_view kAnalysis = "analysis", kPlan = "plan";

}  // namespace

Results::Results(Store& store, const worker::Build& build)
    : store_(store), build_(absl::StrCat(build.planner(), " ", build.libtorch())) {}

std::string Results::Key(const Request& request, bool cut_short) const {
  return Sha256(absl::StrCat(request.digest, " ", build_, " ", request.calibration, " ",
                             cut_short ? absl::FormatDuration(request.time_limit) : ""));
}

std::optional<worker::Result> Results::Find(const Request& request) {
  worker::Result result;
  if (request.job.has_analyze()) {
    const absl::StatusOr<Record> record = store_.Get(kAnalysis, Key(request, false), true);
    if (record.ok() && result.mutable_analysis()->ParseFromString(record->detail)) return result;
    return std::nullopt;
  }
  for (const bool cut_short : {false, true}) {
    absl::StatusOr<v1::Plan> plan = GetPlan(Key(request, cut_short), request.with_program);
    if (!plan.ok()) continue;
    *result.mutable_plan() = *std::move(plan);
    return result;
  }
  return std::nullopt;
}

worker::Result Results::Keep(const Request& request, worker::Result result) {
  const std::string key = Key(request, result.cut_short());
  absl::Status stored;
  if (result.has_analysis()) {
    result.mutable_analysis()->set_graph_fingerprint(request.graph_fingerprint);
    stored = store_.Put(kAnalysis, key, {.detail = result.analysis().SerializeAsString()});
  } else {
    v1::Plan& plan = *result.mutable_plan();
    plan.set_id(key);
    plan.set_graph_fingerprint(request.graph_fingerprint);
    v1::Plan detail;
    const auto swap_detail = [&] {
      detail.mutable_nodes()->Swap(plan.mutable_nodes());
      detail.mutable_timeline()->Swap(plan.mutable_timeline());
      v1::Program* const program = detail.release_program();
      detail.set_allocated_program(plan.release_program());
      plan.set_allocated_program(program);
    };
    swap_detail();
    stored = store_.Put(kPlan, key, {plan.SerializeAsString(), detail.SerializeAsString()});
    if (request.with_program) swap_detail();
  }
  if (stored.ok()) return result;
  if (absl::IsAlreadyExists(stored)) {
    // An id names one plan, and searches that were cut short can differ.
    if (std::optional<worker::Result> first = Find(request)) return *std::move(first);
  }
  LOG(WARNING) << "cannot store " << key << ": " << stored.message();
  if (result.has_plan()) {
    result.mutable_plan()->add_warnings(absl::StrCat(
        "The server could not store this plan, so its id will not open it: ", stored.message()));
  }
  return result;
}

absl::StatusOr<v1::Plan> Results::GetPlan(std::string_view id, bool with_program) {
  const absl::StatusOr<Record> record = store_.Get(kPlan, id, with_program);
  if (absl::IsNotFound(record.status())) {
    return absl::NotFoundError(absl::StrCat("no stored plan has the id ", Quoted(id)));
  }
  RETURN_IF_ERROR(record.status(), "cannot read the store: ");
  v1::Plan plan;
  if (plan.ParseFromString(record->summary) &&
      (!with_program || plan.MergeFromString(record->detail)))
    return plan;
  return absl::DataLossError(absl::StrCat("the stored plan ", Quoted(id), " cannot be read"));
}

}  // namespace meshplan

#include "server/front/computation.h"

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/graph/status.h"
#include "server/rpc/status.h"

namespace meshplan {
namespace {

// New measurements can lead to a plan with other nodes, and so on.
constexpr int kMaxSimulations = 5;

}  // namespace

void Computation::Start() {
  // An analysis that is not asked to measure is the same on every server.
  const auto known = request_.measure || request_.job.has_plan()
                         ? backend_.measurements.Of(request_.device)
                         : std::make_shared<const Measurements::Snapshot>();
  request_.calibration = known->digest;
  if (std::optional<worker::Result> stored = backend_.results.Find(request_)) {
    return Answer(*std::move(stored), true);
  }
  request_.job.mutable_measurements()->Assign(known->all.begin(), known->all.end());
  ++simulations_;
  backend_.fleet.local().Submit(*this);
}

void Computation::Complete(absl::StatusOr<worker::Result> result) {
  if (!result.ok()) return Answer(result.status(), false);
  if (!is_measuring()) return AfterSimulating(*std::move(result));
  const absl::Status status = TakeAttempts(std::move(*result->mutable_attempts()));
  if (!status.ok()) return Answer(status, false);
  is_measuring() ? Measure() : Start();
}

void Computation::AfterSimulating(worker::Result result) {
  std::map<std::string, std::string> reasons;  // By operator.
  for (const v1::Graph& call : result.unmeasured().calls()) {
    const auto failure = failures_.find(call.SerializeAsString());
    if (failure != failures_.end()) {
      reasons[call.nodes(0).op()] = failure->second;
    } else if (simulations_ == kMaxSimulations) {
      reasons.try_emplace(call.nodes(0).op(), "the plan still changed in the last round");
    } else {
      *measuring_.mutable_measure()->add_calls() = call;
    }
  }
  if (is_measuring()) return Measure();
  if (result.has_refusal()) {
    const worker::Refusal& refusal = result.refusal();
    return Answer(WithDetail(absl::FailedPreconditionError(refusal.message()), refusal.detail()),
                  false);
  }

  for (const auto& [op, reason] : reasons) {
    std::string& warning = result.has_plan() ? *result.mutable_plan()->add_warnings()
                                             : *result.mutable_analysis()->add_warnings();
    warning = absl::StrCat("a call of ", op, " is simulated, not measured: ", reason);
    request_.calibration += warning;  // So that the same request tries again.
  }
  Answer(backend_.results.Keep(request_, std::move(result)), false);
}

absl::Status Computation::TakeAttempts(worker::Attempts attempts) {
  auto& calls = *measuring_.mutable_measure()->mutable_calls();
  const int count = attempts.attempts_size();
  if (count == 0 || count > calls.size()) {
    return absl::InternalError("a worker's measurements are not those that it was asked for");
  }
  std::vector<worker::Measurement> measured;
  for (int i = 0; i < count; ++i) {
    worker::Attempt& attempt = *attempts.mutable_attempts(i);
    if (attempt.has_measurement()) {
      *measured.emplace_back(std::move(*attempt.mutable_measurement())).mutable_call() = calls[i];
    } else {
      failures_[calls[i].SerializeAsString()] = attempt.failure();
    }
  }
  calls.DeleteSubrange(0, count);
  const absl::Status added = backend_.measurements.Add(request_.device, std::move(measured));
  return added.ok() ? added : absl::InternalError(absl::StrCat("from a worker, ", added.message()));
}

void Computation::Measure() {
  const absl::StatusOr<WorkerPool*> pool = backend_.fleet.Having(request_.device);
  if (!pool.ok()) return Answer(pool.status(), false);
  (*pool)->Submit(*this);
}

}  // namespace meshplan

#include "server/jobs/computation.h"

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/log/log.h"
#include "core/base/status.h"
#include "server/convert/convert.h"
#include "server/rpc/status.h"

namespace meshplan {
namespace {

// New measurements can lead to a plan with other nodes, and so on.
constexpr int kMaxSimulations = 5;

struct Computation {
  absl::StatusOr<Computed> Run() {
    if (request.kind() == kCapture) return Capture();
    for (int simulations = 1;; ++simulations) {
      ASSIGN_OR_RETURN(Computed computed, Simulate());
      worker::Job wanted;
      std::map<std::string, std::string> reasons;  // By operator.
      for (const v1::Graph& call : computed.result.unmeasured().calls()) {
        if (const auto failure = failures.find(call.SerializeAsString());
            failure != failures.end()) {
          reasons[call.nodes(0).op()] = failure->second;
        } else if (simulations == kMaxSimulations) {
          reasons.try_emplace(call.nodes(0).op(), "the plan still changed in the last round");
        } else {
          *wanted.mutable_measure()->add_calls() = call;
        }
      }
      if (!wanted.has_measure()) return Conclude(std::move(computed), reasons);
      while (!wanted.measure().calls().empty()) RETURN_IF_ERROR(MeasureSome(wanted));
    }
  }

  absl::StatusOr<Computed> Capture() {
    absl::StatusOr<worker::Result> result =
        fleet.Capture({request.options, request.time_limit, is_cancelled, report});
    if (absl::IsAborted(result.status())) return results.Quarantine(request, result.status());
    RETURN_IF_ERROR(result.status(), "hf_config: ");
    return Computed{*std::move(result)};
  }

  absl::StatusOr<Computed> Simulate() {
    report(InPhase(v1::PHASE_TRACING));
    ASSIGN_OR_RETURN(const Evidence evidence, results.EvidenceFor(request));
    Computed computed{.calibration = evidence.Digest()};
    worker::Job job = request.options;
    if (evidence.refinement) *job.mutable_refinement() = *evidence.refinement;
    v1::Graph& graph = job.has_plan() ? *job.mutable_plan()->mutable_graph()
                                      : *job.mutable_analyze()->mutable_graph();
    if (!graph.ParseFromString(request.graph.bytes)) return absl::DataLossError("a damaged graph");
    job.mutable_measurements()->Assign(evidence.measured->all.begin(),
                                       evidence.measured->all.end());
    for (const worker::Measurement& each : unstored) {
      *job.add_measurements() = each;
      computed.calibration += each.SerializeAsString();
    }
    ASSIGN_OR_RETURN(computed.result, Send(fleet.local(), job));
    return computed;
  }

  // Takes the calls that it has tried out of `wanted`.
  absl::Status MeasureSome(worker::Job& wanted) {
    report(InPhase(v1::PHASE_MEASURING));
    ASSIGN_OR_RETURN(WorkerPool* const pool, fleet.PoolWithDevice(request.device));
    ASSIGN_OR_RETURN(worker::Result result, Send(*pool, wanted));
    auto& calls = *wanted.mutable_measure()->mutable_calls();
    const int count = result.attempts().attempts_size();
    if (count == 0 || count > calls.size()) {
      return absl::InternalError("a worker's measurements are not those that it was asked for");
    }
    for (int i = 0; i < count; ++i) {
      worker::Attempt& attempt = *result.mutable_attempts()->mutable_attempts(i);
      if (attempt.has_measurement()) {
        *attempt.mutable_measurement()->mutable_call() = calls[i];
        RETURN_IF_ERROR(Store(attempt.measurement()));
      } else {
        failures[calls[i].SerializeAsString()] = attempt.failure();
      }
    }
    calls.DeleteSubrange(0, count);
    return absl::OkStatus();
  }

  absl::Status Store(const worker::Measurement& measurement) {
    if (const absl::Status valid = FromProto(measurement).status(); !valid.ok()) {
      return absl::InternalError(absl::StrCat("from a worker, ", valid.message()));
    }
    absl::Status stored = results.measurements().Add(request.tenant, request.device, measurement);
    if (stored.ok() || absl::IsUnavailable(stored)) return stored;
    LOG_EVERY_N_SEC(WARNING, 60) << "cannot store a measurement: " << stored.message();
    unstored.push_back(measurement);
    return absl::OkStatus();
  }

  absl::StatusOr<worker::Result> Send(WorkerPool& pool, const worker::Job& job) {
    absl::StatusOr<worker::Result> result =
        pool.Run({job, request.time_limit, is_cancelled, report});
    if (absl::IsAborted(result.status())) return results.Quarantine(request, result.status());
    return result;
  }

  static absl::StatusOr<Computed> Conclude(Computed computed,
                                           const std::map<std::string, std::string>& reasons) {
    worker::Result& result = computed.result;
    if (result.has_refusal()) {
      return WithDetail(absl::FailedPreconditionError(result.refusal().message()),
                        result.refusal().detail());
    }
    for (const auto& [op, reason] : reasons) {
      std::string& warning = result.has_plan() ? *result.mutable_plan()->add_warnings()
                                               : *result.mutable_analysis()->add_warnings();
      warning = absl::StrCat("a call of ", op, " is simulated, not measured: ", reason);
      computed.calibration += warning;  // So that the same request tries again.
    }
    return computed;
  }

  const Request& request;
  Fleet& fleet;
  Results& results;
  const std::atomic<bool>& is_cancelled;
  absl::FunctionRef<void(const v1::Progress&)> report;

  absl::flat_hash_map<std::string, std::string> failures;  // Why, by serialized call.
  std::vector<worker::Measurement> unstored;
};

}  // namespace

absl::StatusOr<Computed> Compute(const Request& request, Fleet& fleet, Results& results,
                                 const std::atomic<bool>& is_cancelled,
                                 absl::FunctionRef<void(const v1::Progress&)> report) {
  return Computation{request, fleet, results, is_cancelled, report}.Run();
}

v1::Progress InPhase(v1::Phase phase) {
  v1::Progress progress;
  progress.set_phase(phase);
  return progress;
}

}  // namespace meshplan

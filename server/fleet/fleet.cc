#include "server/fleet/fleet.h"

#include <utility>

#include "absl/log/log.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "server/fleet/capture_process.h"
#include "server/fleet/losses.h"

namespace meshplan {

absl::StatusOr<std::unique_ptr<Fleet>> Fleet::Start(const FleetOptions& options, Metrics& metrics) {
  std::unique_ptr<Fleet> fleet(new Fleet(options, metrics));
  RETURN_IF_ERROR(fleet->StartLocal());
  for (const std::string& address : options.remote_addresses) {
    RETURN_IF_ERROR(fleet->StartRemote(address));
  }
  fleet->size_ = options.processes + static_cast<int>(options.remote_addresses.size());
  return fleet;
}

absl::Status Fleet::StartLocal() {
  ASSIGN_OR_RETURN(std::unique_ptr<Worker> first, SpawnWorker(options_.process));
  build_ = first->description().build();
  if (!first->description().simulates()) {
    return absl::FailedPreconditionError(absl::StrCat(
        "with LibTorch ", build_.libtorch(), " the worker only measures; planning needs 2.13"));
  }
  const auto spawn = [process = options_.process,
                      build =
                          build_.SerializeAsString()]() -> absl::StatusOr<std::unique_ptr<Worker>> {
    ASSIGN_OR_RETURN(std::unique_ptr<Worker> worker, SpawnWorker(process));
    if (worker->description().build().SerializeAsString() == build) return worker;
    return absl::UnavailableError("the worker's program has changed on disk; restart the server");
  };
  pools_.push_back(std::make_unique<WorkerPool>(WorkerPool::Source{spawn, options_.processes},
                                                std::move(first), options_.overrun, metrics_));
  return absl::OkStatus();
}

absl::Status Fleet::StartRemote(const std::string& address) {
  RETURN_IF_ERROR(CredentialsToCall(address, options_.remote_security).status(),
                  "cannot use the worker ", Quoted(address), ": ");
  // Each connection reads the certificates again, since they may have been renewed.
  const auto call = [this, address]() -> absl::StatusOr<std::unique_ptr<Worker>> {
    const auto credentials = CredentialsToCall(address, options_.remote_security);
    if (!credentials.ok()) return absl::UnavailableError(credentials.status().message());
    return Worker::ConnectTo(address, *credentials);
  };
  absl::StatusOr<std::unique_ptr<Worker>> first = call();
  if (!first.ok()) LOG(WARNING) << first.status().message();
  pools_.push_back(
      std::make_unique<WorkerPool>(WorkerPool::Source{.open = call, .keeps_trying = true},
                                   std::move(first), options_.overrun, metrics_));
  return absl::OkStatus();
}

absl::StatusOr<worker::Result> Fleet::Capture(const Dispatch& dispatch) {
  for (Losses losses(dispatch, metrics_);;) {
    metrics_.worker_runs.Add({{"kind", "capture"}}).Increment();
    absl::StatusOr<worker::Result> result =
        RunCapture(options_.process, dispatch, options_.overrun);
    const absl::Status& status = result.status();
    if (status.ok() || absl::IsInvalidArgument(status) || absl::IsFailedPrecondition(status))
      return result;
    RETURN_IF_ERROR(losses.Note(status));
  }
}

absl::StatusOr<WorkerPool*> Fleet::PoolWithDevice(std::string_view device) {
  WorkerPool* best = nullptr;
  std::vector<std::string> others;
  for (const std::unique_ptr<WorkerPool>& pool : pools_) {
    const absl::StatusOr<worker::Description> worker = pool->description();
    if (!worker.ok()) {
      others.emplace_back(worker.status().message());
    } else if (!absl::EqualsIgnoreCase(worker->device(), device)) {
      others.push_back(
          absl::StrCat("one has ", Quoted(worker->device()), " on ", Quoted(worker->hardware())));
    } else if (best == nullptr || pool->load() <= best->load()) {
      best = pool.get();  // In a tie a remote one, which has no planning to disturb its times.
    }
  }
  if (best != nullptr) return best;
  return absl::FailedPreconditionError(
      absl::StrCat("measure needs a worker with the device ", Quoted(device),
                   ", and there is none: ", absl::StrJoin(others, "; ")));
}

}  // namespace meshplan

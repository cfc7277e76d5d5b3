// meshplan-worker: runs untrusted graphs in LibTorch for a front end, which spawns it.

#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <memory>
#include <new>
#include <sstream>
#include <string>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/log/initialize.h"
#include "absl/synchronization/mutex.h"
#include "core/analysis/analyze.h"
#include "core/analysis/fake_runner.h"
#include "core/graph/status.h"
#include "core/planner/planner.h"
#include "server/convert/convert.h"
#include "server/rpc/listener.h"
#include "server/rpc/sha256.h"
#include "server/rpc/status.h"
#include "server/worker/exit_status.h"
#include "server/worker/worker.grpc.pb.h"
#include "torch/headeronly/version.h"

ABSL_FLAG(std::string, listen, "", "The socket, as unix:PATH.");
ABSL_FLAG(int, owner, 0, "The process id of the front end.");
ABSL_FLAG(uint64_t, memory_bytes, RLIM_INFINITY, "The limit on this process's data.");

namespace meshplan {
namespace {

absl::Status RunAnalyze(const v1::AnalyzeRequest& request, worker::Result& result) {
  ASSIGN_OR_RETURN(const Graph graph, FromProto(request.graph(), GraphLimits::None()));
  ASSIGN_OR_RETURN(const Device device, PresetDevice(request.device()));
  ASSIGN_OR_RETURN(const Analysis analysis, Analyze(graph, *MakeFakeRunner(device.type)));
  *result.mutable_analysis() = ToProto(analysis);
  result.mutable_analysis()->set_device(device.name);
  return absl::OkStatus();
}

absl::Status RunPlan(const v1::PlanRequest& request, worker::Result& result) {
  ASSIGN_OR_RETURN(const Graph graph, FromProto(request.graph(), GraphLimits::None()));
  ASSIGN_OR_RETURN(const PlanOptions options, FromProto(request));
  const absl::StatusOr<Plan> plan =
      MakePlan(graph, options, *MakeFakeRunner(options.cluster.device.type));
  if (const std::optional<int64_t> budget = MinMemoryBudget(plan.status())) {
    v1::Infeasible detail;
    detail.set_min_memory_budget(*budget);
    return WithDetail(absl::FailedPreconditionError(plan.status().message()), detail);
  }
  RETURN_IF_ERROR(plan.status());
  *result.mutable_plan() = ToProto(*plan, options);
  result.set_cut_short(plan->cut_short);
  return absl::OkStatus();
}

class WorkerService final : public worker::Worker::Service {
 public:
  grpc::Status Describe(grpc::ServerContext*, const worker::DescribeRequest*,
                        worker::Build* build) override {
    std::ostringstream executable;
    if (!(executable << std::ifstream("/proc/self/exe", std::ios::binary).rdbuf())) {
      return ToGrpc(absl::InternalError("the worker cannot read its own executable"));
    }
    build->set_planner(Sha256(executable.view()));
    build->set_libtorch(TORCH_VERSION);
    return grpc::Status::OK;
  }

  grpc::Status Run(grpc::ServerContext*, const worker::Job* job, worker::Result* result) override {
    const absl::MutexLock lock(mutex_);
    return ToGrpc(job->has_plan() ? RunPlan(job->plan(), *result)
                                  : RunAnalyze(job->analyze(), *result));
  }

 private:
  absl::Mutex mutex_;  // The fake device is global.
};

void LowerLimit(int resource, rlim_t value) {
  rlimit limit{};
  getrlimit(resource, &limit);
  limit.rlim_cur = limit.rlim_max = std::min(value, limit.rlim_cur);
  setrlimit(resource, &limit);
}

absl::Status Serve() {
  LowerLimit(RLIMIT_CORE, 0);
  LowerLimit(RLIMIT_DATA, absl::GetFlag(FLAGS_memory_bytes));
  std::set_new_handler([] { std::_Exit(kOutOfMemoryExitStatus); });

  WorkerService service;
  ASSIGN_OR_RETURN(
      const std::unique_ptr<Listener> listener,
      Listener::Start({.address = absl::GetFlag(FLAGS_listen), .owner = absl::GetFlag(FLAGS_owner)},
                      service, worker::Worker::service_full_name()));
  listener->WaitForStop();
  // A clean shutdown would wait for the running job, and a worker has nothing to save.
  listener->RemoveSocket();
  std::_Exit(EXIT_SUCCESS);
}

}  // namespace
}  // namespace meshplan

int main(int argc, char** argv) {
  meshplan::Listener::HoldSignals();
  absl::ParseCommandLine(argc, argv);
  absl::InitializeLog();
  const absl::Status status = meshplan::Serve();
  std::cerr << "meshplan-worker: " << status.message() << '\n';
  return EXIT_FAILURE;
}

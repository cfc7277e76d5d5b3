// meshplan-worker: runs untrusted graphs in LibTorch for a front end, which spawns or calls it.

#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <memory>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/log/initialize.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "core/base/status.h"
#include "core/cluster/parse.h"
#include "core/runner/last_node.h"
#include "core/torch/measure/measure.h"
#include "core/torch/ops/own_operators.h"
#include "server/base/sha256.h"
#include "server/convert/convert.h"
#include "server/rpc/listener.h"
#include "server/rpc/status.h"
#include "server/worker/confine.h"
#include "server/worker/simulate.h"
#include "server/worker/worker.grpc.pb.h"

ABSL_FLAG(std::string, listen, "127.0.0.1:50052", "HOST:PORT or unix:PATH. Port 0 is a free one.");
ABSL_FLAG(std::string, health_listen, "", "Another address, for health checks alone, without TLS.");
ABSL_FLAG(std::string, device, "auto", "Where it measures: cpu, cuda:N, or auto for a GPU if any.");
ABSL_FLAG(std::string, name, "", "The device's name in requests. Left out, its preset's.");
ABSL_FLAG(std::string, tls_cert, "", "For mutual TLS: this worker's certificate, in PEM.");
ABSL_FLAG(std::string, tls_key, "", "Its private key.");
ABSL_FLAG(std::string, tls_ca, "", "The authority that has signed the front ends' certificates.");
ABSL_FLAG(bool, insecure, false, "Allow an address other than loopback, without TLS.");
ABSL_FLAG(int, owner, 0, "For a spawned worker: the process id of the front end.");
ABSL_FLAG(std::string, last_node, "", "For a spawned worker: a file in which it notes each node.");
ABSL_FLAG(uint64_t, memory_bytes, RLIM_INFINITY, "The limit on this process's data.");

namespace meshplan {
namespace {

using absl::GetFlag;

#ifdef MESHPLAN_FAKE_DEVICE
constexpr bool kSimulates = true;
#else
constexpr bool kSimulates = false;
#endif

// Then the front end stores what there is, and other callers get their turn.
constexpr absl::Duration kMeasuringTurn = absl::Seconds(5);

absl::StatusOr<worker::Description> DescriptionOf(const Hardware& hardware) {
  std::ostringstream executable;
  if (!(executable << std::ifstream("/proc/self/exe", std::ios::binary).rdbuf())) {
    return absl::InternalError("the worker cannot read its own executable");
  }
  std::string name = absl::AsciiStrToLower(GetFlag(FLAGS_name));
  if (name.empty() && hardware.device == "cpu") name = "cpu";
  if (name.empty()) name = PresetFor(hardware.name, hardware.memory_bytes).value_or(hardware.name);
  worker::Description description;
  description.mutable_build()->set_planner(Sha256(executable.view()));
  description.mutable_build()->set_libtorch(LibTorchVersion());
  description.set_device(name);
  description.set_hardware(hardware.name);
  description.set_simulates(kSimulates);
  return description;
}

class WorkerService final : public worker::Worker::Service {
 public:
  WorkerService(Hardware hardware, worker::Description description, LastNode* last_node)
      : hardware_(std::move(hardware)),
        description_(std::move(description)),
        last_node_(last_node) {}

  grpc::Status Describe(grpc::ServerContext*, const worker::DescribeRequest*,
                        worker::Description* description) override {
    *description = description_;
    return grpc::Status::OK;
  }

  grpc::Status Run(grpc::ServerContext*, const worker::Job* job, worker::Result* result) override {
    const absl::MutexLock lock(mutex_);
    LastNode::kept = last_node_;
    if (last_node_ != nullptr) *last_node_ = {};
    const auto report = [this](v1::Progress progress) {
      const absl::MutexLock progress_lock(progress_mutex_);
      progress_ = std::move(progress);
    };
    const absl::Cleanup forget = [&] { report({}); };
    if (job->has_measure()) return ToGrpc(MeasureSome(job->measure(), *result->mutable_attempts()));
    if constexpr (kSimulates) return ToGrpc(Simulate(*job, *result, report));
    return ToGrpc(absl::FailedPreconditionError("with this LibTorch, a worker only measures"));
  }

  grpc::Status Observe(grpc::ServerContext*, const worker::ObserveRequest*,
                       v1::Progress* progress) override {
    const absl::MutexLock lock(progress_mutex_);
    *progress = progress_;
    return grpc::Status::OK;
  }

 private:
  absl::Status MeasureSome(const worker::Calls& calls, worker::Attempts& attempts) const {
    const absl::Time end = absl::Now() + kMeasuringTurn;
    for (const v1::Graph& proto : calls.calls()) {
      ASSIGN_OR_RETURN(const Graph call, ReadCall(proto));
      worker::Attempt& attempt = *attempts.add_attempts();
      if (const absl::StatusOr<Measurement> measured = Measure(call, hardware_); measured.ok()) {
        *attempt.mutable_measurement() = ToProto(*measured);
        attempt.mutable_measurement()->set_measured_on(
            absl::StrCat(hardware_.name, ", LibTorch ", LibTorchVersion()));
      } else if (IsUsable(hardware_)) {
        attempt.set_failure(measured.status().message());
      } else {
        std::cerr << "meshplan-worker: lost the device: " << measured.status().message() << '\n';
        std::_Exit(EXIT_FAILURE);
      }
      if (absl::Now() > end) break;
    }
    return absl::OkStatus();
  }

  const Hardware hardware_;
  const worker::Description description_;
  LastNode* const last_node_;
  absl::Mutex mutex_;  // Jobs would disturb each other's times, and share one memory limit.
  absl::Mutex progress_mutex_;
  v1::Progress progress_ ABSL_GUARDED_BY(progress_mutex_);
};

absl::Status Serve() {
  LastNode* const last_node = Confine(GetFlag(FLAGS_memory_bytes), GetFlag(FLAGS_last_node));
  ASSIGN_OR_RETURN(const Hardware hardware, FindHardware(GetFlag(FLAGS_device)));
  ASSIGN_OR_RETURN(const worker::Description description, DescriptionOf(hardware));
  RegisterOwnOperators();  // Else the first request would wait while they are compiled.
  WorkerService service(hardware, description, last_node);
  const ListenOptions options{.address = GetFlag(FLAGS_listen),
                              .security = {GetFlag(FLAGS_tls_cert), GetFlag(FLAGS_tls_key),
                                           GetFlag(FLAGS_tls_ca), GetFlag(FLAGS_insecure)},
                              .health_address = GetFlag(FLAGS_health_listen),
                              .owner = GetFlag(FLAGS_owner)};
  ASSIGN_OR_RETURN(const std::unique_ptr<Listener> listener,
                   Listener::Start(options, {&service}, worker::Worker::service_full_name()));
  std::cout << "measures " << Quoted(description.device()) << " on " << hardware.device << ", "
            << hardware.name << (kSimulates ? "; analyses and plans" : "; only measures") << '\n'
            << std::flush;
  listener->WaitForStop();
  // A clean shutdown would wait for the running job, and a worker has nothing to save.
  unlink(GetFlag(FLAGS_last_node).c_str());
  listener->RemoveSocket();
  std::_Exit(EXIT_SUCCESS);
}

}  // namespace
}  // namespace meshplan

int main(int argc, char** argv) {
  meshplan::Listener::HoldSignals();
  absl::SetProgramUsageMessage("Runs graphs in LibTorch for meshplan-server.");
  absl::SetFlagsUsageConfig({
      .contains_help_flags = [](std::string_view file) { return file.ends_with("worker/main.cc"); },
  });
  const std::vector<char*> rest = absl::ParseCommandLine(argc, argv);
  absl::InitializeLog();
  const absl::Status status =
      rest.size() > 1 ? meshplan::Invalid("unexpected argument ", meshplan::Quoted(rest[1]))
                      : meshplan::Serve();
  std::cerr << "meshplan-worker: " << status.message() << '\n';
  return EXIT_FAILURE;
}

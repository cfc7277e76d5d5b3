// meshplan-server: the front end. It validates, stores and queues, and leaves LibTorch to workers.

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "core/cluster/units.h"
#include "core/graph/status.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "server/front/service.h"
#include "server/rpc/health.pb.h"
#include "server/rpc/listener.h"

namespace meshplan {
namespace {

// The value of a flag that takes a unit, as in --worker_memory=8GiB.
struct Size {
  int64_t bytes;
};

bool AbslParseFlag(std::string_view text, Size* size, std::string* error) {
  const absl::StatusOr<int64_t> bytes = ParseBytes(text);
  *error = bytes.status().message();
  size->bytes = bytes.value_or(0);
  return bytes.ok();
}

std::string AbslUnparseFlag(Size size) {
  if (size.bytes % (1 << 30) == 0) return absl::StrCat(size.bytes >> 30, "GiB");
  if (size.bytes % (1 << 20) == 0) return absl::StrCat(size.bytes >> 20, "MiB");
  return absl::StrCat(size.bytes);
}

constexpr RequestLimits kLimits;
const FleetOptions kFleet;

}  // namespace
}  // namespace meshplan

using meshplan::kFleet, meshplan::kLimits, meshplan::Size;

ABSL_FLAG(std::string, listen, "127.0.0.1:50051", "HOST:PORT or unix:PATH. Port 0 is a free one.");
ABSL_FLAG(bool, insecure, false, "Allow addresses other than loopback, without authentication.");
ABSL_FLAG(std::string, store, "", "The SQLite file of results. Left out, they stay in memory.");
ABSL_FLAG(int, owner, 0, "For a private server: the parent's process id. It exits with it.");
ABSL_FLAG(absl::Duration, shutdown_grace, absl::Seconds(25), "How long jobs get after SIGTERM.");

ABSL_FLAG(int, workers, kFleet.processes, "The number of worker processes.");
ABSL_FLAG(Size, worker_memory, {kFleet.process.memory_bytes}, "The memory limit of each worker.");
ABSL_FLAG(absl::Duration, worker_overrun, kFleet.queue.overrun,
          "How long a job may run past its time limit before its worker is killed.");
ABSL_FLAG(std::string, device, kFleet.process.device,
          "Where the worker processes measure: cpu, cuda:N, or auto for a GPU if any.");
ABSL_FLAG(std::vector<std::string>, remote_workers, {},
          "More workers to measure on, as HOST:PORT,...");
ABSL_FLAG(std::string, worker_tls_cert, "",
          "For mutual TLS with them: this server's certificate, in PEM.");
ABSL_FLAG(std::string, worker_tls_key, "", "Its private key.");
ABSL_FLAG(std::string, worker_tls_ca, "",
          "The authority that has signed the workers' certificates.");
ABSL_FLAG(absl::Duration, time_limit, kLimits.default_time_limit, "For requests that give none.");

ABSL_FLAG(absl::Duration, max_time_limit, kLimits.max_time_limit, "The longest time limit.");
ABSL_FLAG(Size, max_request_size, {64 << 20}, "The largest request.");
ABSL_FLAG(Size, max_response_size, {256 << 20}, "The largest response.");
ABSL_FLAG(Size, max_store_size, {int64_t{10} << 30}, "Past it, new results are not stored.");
ABSL_FLAG(int, max_queue_jobs, kFleet.queue.jobs, "The most jobs that wait for a worker.");
ABSL_FLAG(Size, max_queue_size, {kFleet.queue.bytes}, "The most memory that waiting jobs hold.");
ABSL_FLAG(int64_t, max_devices, kLimits.devices, "The most devices in a cluster.");
ABSL_FLAG(int, max_nodes, kLimits.graph.nodes, "The most nodes in a graph.");
ABSL_FLAG(int, max_inputs, kLimits.graph.inputs, "The most inputs of a graph.");
ABSL_FLAG(int, max_list_depth, kLimits.graph.list_depth, "The deepest nesting of lists.");
ABSL_FLAG(int, max_list_length, kLimits.graph.list_length, "The most items in a list.");
ABSL_FLAG(int, max_name_length, kLimits.graph.name_length, "The most bytes in a name.");
ABSL_FLAG(int, max_rank, kLimits.graph.rank, "The most dimensions of an input.");

namespace meshplan {
namespace {

using absl::GetFlag;

int MessageBytes(Size size) {
  return static_cast<int>(std::min<int64_t>(size.bytes, std::numeric_limits<int>::max()));
}

absl::Status Serve() {
  const RequestLimits limits{
      .graph = {.nodes = GetFlag(FLAGS_max_nodes),
                .inputs = GetFlag(FLAGS_max_inputs),
                .list_depth = GetFlag(FLAGS_max_list_depth),
                .list_length = GetFlag(FLAGS_max_list_length),
                .name_length = GetFlag(FLAGS_max_name_length),
                .rank = GetFlag(FLAGS_max_rank)},
      .devices = GetFlag(FLAGS_max_devices),
      .default_time_limit = GetFlag(FLAGS_time_limit),
      .max_time_limit = GetFlag(FLAGS_max_time_limit),
  };
  const FleetOptions fleet_options{
      .process = {.program = std::filesystem::read_symlink("/proc/self/exe")
                                 .replace_filename("meshplan-worker"),
                  .memory_bytes = GetFlag(FLAGS_worker_memory).bytes,
                  .device = GetFlag(FLAGS_device)},
      .processes = GetFlag(FLAGS_workers),
      .remote_addresses = GetFlag(FLAGS_remote_workers),
      .remote_security = {GetFlag(FLAGS_worker_tls_cert), GetFlag(FLAGS_worker_tls_key),
                          GetFlag(FLAGS_worker_tls_ca), GetFlag(FLAGS_insecure)},
      .queue = {.jobs = GetFlag(FLAGS_max_queue_jobs),
                .bytes = GetFlag(FLAGS_max_queue_size).bytes,
                .overrun = GetFlag(FLAGS_worker_overrun)},
  };
  const ListenOptions listen_options{
      .address = GetFlag(FLAGS_listen),
      .security = {.insecure = GetFlag(FLAGS_insecure)},
      .max_request_bytes = MessageBytes(GetFlag(FLAGS_max_request_size)),
      .max_response_bytes = MessageBytes(GetFlag(FLAGS_max_response_size)),
      .owner = GetFlag(FLAGS_owner),
  };
  if (fleet_options.processes < 1) return Invalid("--workers must be at least 1");
  if (limits.default_time_limit <= absl::ZeroDuration() ||
      limits.default_time_limit > limits.max_time_limit) {
    return Invalid("--time_limit must be positive, and at most --max_time_limit");
  }

  ASSIGN_OR_RETURN(const std::unique_ptr<Store> store,
                   OpenSqliteStore(GetFlag(FLAGS_store), GetFlag(FLAGS_max_store_size).bytes));
  ASSIGN_OR_RETURN(const std::unique_ptr<Fleet> fleet, Fleet::Start(fleet_options));
  Results results(*store, fleet->build());
  Measurements measurements(*store);
  PlannerService service(limits, {results, measurements, *fleet});
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  google::protobuf::LinkMessageReflection<grpc::health::v1::HealthCheckRequest>();
  ASSIGN_OR_RETURN(const std::unique_ptr<Listener> listener,
                   Listener::Start(listen_options, service, v1::Planner::service_full_name()));
  const bool callers_remain = listener->WaitForStop();
  fleet->Stop(callers_remain ? GetFlag(FLAGS_shutdown_grace) : absl::ZeroDuration());
  return absl::OkStatus();
}

}  // namespace
}  // namespace meshplan

int main(int argc, char** argv) {
  meshplan::Listener::HoldSignals();
  std::signal(SIGCHLD, SIG_DFL);  // If the parent ignored it, workers would leave no exit status.
  absl::SetProgramUsageMessage("Serves meshplan.v1.Planner over gRPC.");
  absl::SetFlagsUsageConfig({
      .contains_help_flags = [](std::string_view file) { return file.ends_with("front/main.cc"); },
      .version_string = [] { return std::string("meshplan-server " MESHPLAN_VERSION "\n"); },
  });
  const std::vector<char*> rest = absl::ParseCommandLine(argc, argv);
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverity::kWarning);
  const absl::Status status =
      rest.size() > 1 ? meshplan::Invalid("unexpected argument ", meshplan::Quoted(rest[1]))
                      : meshplan::Serve();
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << "meshplan-server: " << status.message() << '\n';
  return EXIT_FAILURE;
}

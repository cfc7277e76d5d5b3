// meshplan-server: the front end. It validates, stores and queues, and leaves LibTorch to workers.

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <limits>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "core/base/status.h"
#include "core/base/units.h"
#include "server/base/log.h"
#include "server/front/server.h"

namespace meshplan {
namespace {

// The value of a flag that takes a unit, as in --worker_memory=8GiB.
struct ByteSize {
  int64_t bytes;
};

bool AbslParseFlag(std::string_view text, ByteSize* size, std::string* error) {
  const absl::StatusOr<int64_t> bytes = ParseBytes(text);
  *error = bytes.status().message();
  size->bytes = bytes.value_or(0);
  return bytes.ok();
}

std::string AbslUnparseFlag(ByteSize size) {
  if (size.bytes % (1 << 30) == 0) return absl::StrCat(size.bytes >> 30, "GiB");
  if (size.bytes % (1 << 20) == 0) return absl::StrCat(size.bytes >> 20, "MiB");
  return absl::StrCat(size.bytes);
}

const ServerOptions kDefaults;

}  // namespace
}  // namespace meshplan

using meshplan::kDefaults, meshplan::ByteSize;

ABSL_FLAG(std::string, listen, "127.0.0.1:50051", "HOST:PORT or unix:PATH. Port 0 is a free one.");
ABSL_FLAG(std::string, tls_cert, "", "For TLS: this server's certificate, in PEM.");
ABSL_FLAG(std::string, tls_key, "", "Its private key.");
ABSL_FLAG(std::string, tls_ca, "", "Accept client certificates that this authority has signed.");
ABSL_FLAG(std::string, tokens, "", "Accept the tokens in this file, whose lines are TENANT TOKEN.");
ABSL_FLAG(bool, insecure, false, "Allow addresses other than loopback, without TLS.");
ABSL_FLAG(int, owner, 0, "For a private server: the parent's process id. It exits with it.");
ABSL_FLAG(absl::Duration, shutdown_grace, kDefaults.shutdown_grace,
          "How long jobs get after SIGTERM.");

ABSL_FLAG(std::string, health_listen, "", "Another address, for health checks alone, without TLS.");
ABSL_FLAG(std::string, metrics_listen, "", "HOST:PORT for Prometheus, at /metrics.");
ABSL_FLAG(bool, insecure_metrics, false, "Allow that to be an address other than loopback.");
ABSL_FLAG(absl::LogSeverity, log_level, absl::LogSeverity::kWarning,
          "info, which logs each call and job, warning or error.");

ABSL_FLAG(std::string, store, "", "A SQLite file or a PostgreSQL URL. Left out, it is in memory.");
ABSL_FLAG(ByteSize, max_store_size, {kDefaults.store.max_bytes},
          "Past it, the least recently used go.");
ABSL_FLAG(absl::Duration, operation_retention, kDefaults.store.operation_retention,
          "How long an operation is kept after its end.");
ABSL_FLAG(absl::Duration, lease, kDefaults.store.lease,
          "How long the jobs of a silent replica stay its own.");
ABSL_FLAG(absl::Duration, quarantine, kDefaults.store.quarantine,
          "How long a graph that has crashed two workers is refused.");

ABSL_FLAG(int, workers, kDefaults.fleet.processes, "The number of worker processes.");
ABSL_FLAG(ByteSize, worker_memory, {kDefaults.fleet.process.memory_bytes},
          "The memory limit of each worker.");
ABSL_FLAG(absl::Duration, worker_overrun, kDefaults.fleet.overrun,
          "How long a job may run past its time limit before its worker is killed.");
ABSL_FLAG(std::string, device, kDefaults.fleet.process.device,
          "Where the worker processes measure: cpu, cuda:N, or auto for a GPU if any.");
ABSL_FLAG(std::string, python, kDefaults.fleet.process.python,
          "For requests with an hf_config: a Python that has meshplan, PyTorch and transformers.");
ABSL_FLAG(std::vector<std::string>, remote_workers, {},
          "More workers to measure on, as HOST:PORT,...");
ABSL_FLAG(std::string, worker_tls_cert, "",
          "For mutual TLS with them: this server's certificate, in PEM.");
ABSL_FLAG(std::string, worker_tls_key, "", "Its private key.");
ABSL_FLAG(std::string, worker_tls_ca, "",
          "The authority that has signed the workers' certificates.");
ABSL_FLAG(absl::Duration, time_limit, kDefaults.requests.default_time_limit,
          "For requests that give none.");

ABSL_FLAG(absl::Duration, max_time_limit, kDefaults.requests.max_time_limit,
          "The longest time limit.");
ABSL_FLAG(ByteSize, max_request_size, {64 << 20}, "The largest request.");
ABSL_FLAG(ByteSize, max_response_size, {256 << 20}, "The largest response.");
ABSL_FLAG(ByteSize, max_backlog_size, {kDefaults.max_backlog_bytes},
          "The most memory that unread requests hold.");
ABSL_FLAG(int, max_queue_jobs, kDefaults.queue.jobs, "The most jobs that wait for a worker.");
ABSL_FLAG(ByteSize, max_queue_size, {kDefaults.queue.bytes},
          "The most memory that waiting jobs hold.");
ABSL_FLAG(int, max_tenant_jobs, kDefaults.queue.jobs_per_tenant,
          "The most waiting jobs of a tenant.");
ABSL_FLAG(double, max_job_rate, kDefaults.queue.jobs_per_second,
          "New jobs a second, for each token.");
ABSL_FLAG(int, max_job_burst, kDefaults.queue.burst, "How many a token may start at once.");
ABSL_FLAG(int, max_labels, kDefaults.requests.labels, "The most labels in a request.");
ABSL_FLAG(ByteSize, max_config_size, {kDefaults.requests.config_bytes},
          "The largest config.json in a request.");
ABSL_FLAG(int, max_offers, kDefaults.requests.offers, "The most offers in a request.");
ABSL_FLAG(int, max_offer_nodes, kDefaults.requests.offer_nodes, "The most nodes in an offer.");
ABSL_FLAG(int64_t, max_fields, kDefaults.requests.fields,
          "The most fields in a request, at any depth.");
ABSL_FLAG(int64_t, max_devices, kDefaults.requests.devices, "The most devices in a cluster.");
ABSL_FLAG(int, max_nodes, kDefaults.requests.graph.nodes, "The most nodes in a graph.");
ABSL_FLAG(int, max_inputs, kDefaults.requests.graph.inputs, "The most inputs of a graph.");
ABSL_FLAG(int, max_list_depth, kDefaults.requests.graph.list_depth,
          "The deepest nesting of lists.");
ABSL_FLAG(int, max_list_length, kDefaults.requests.graph.list_length, "The most items in a list.");
ABSL_FLAG(int, max_name_length, kDefaults.requests.graph.name_length, "The most bytes in a name.");
ABSL_FLAG(int, max_rank, kDefaults.requests.graph.rank, "The most dimensions of an input.");

namespace meshplan {
namespace {

using absl::GetFlag;

int MessageBytes(ByteSize size) {
  return static_cast<int>(std::min<int64_t>(size.bytes, std::numeric_limits<int>::max()));
}

ServerOptions OptionsFromFlags() {
  return {
      .listen = {.address = GetFlag(FLAGS_listen),
                 .security = {GetFlag(FLAGS_tls_cert), GetFlag(FLAGS_tls_key),
                              GetFlag(FLAGS_tls_ca), GetFlag(FLAGS_insecure)},
                 .health_address = GetFlag(FLAGS_health_listen),
                 .max_request_bytes = MessageBytes(GetFlag(FLAGS_max_request_size)),
                 .max_response_bytes = MessageBytes(GetFlag(FLAGS_max_response_size)),
                 .owner = GetFlag(FLAGS_owner)},
      .tokens_path = GetFlag(FLAGS_tokens),
      .metrics_address = GetFlag(FLAGS_metrics_listen),
      .store = {.location = GetFlag(FLAGS_store),
                .max_bytes = GetFlag(FLAGS_max_store_size).bytes,
                .lease = GetFlag(FLAGS_lease),
                .quarantine = GetFlag(FLAGS_quarantine),
                .operation_retention = GetFlag(FLAGS_operation_retention)},
      .fleet = {.process = {.program = std::filesystem::read_symlink("/proc/self/exe")
                                           .replace_filename("meshplan-worker"),
                            .memory_bytes = GetFlag(FLAGS_worker_memory).bytes,
                            .device = GetFlag(FLAGS_device),
                            .python = GetFlag(FLAGS_python)},
                .processes = GetFlag(FLAGS_workers),
                .remote_addresses = GetFlag(FLAGS_remote_workers),
                .remote_security = {GetFlag(FLAGS_worker_tls_cert), GetFlag(FLAGS_worker_tls_key),
                                    GetFlag(FLAGS_worker_tls_ca), GetFlag(FLAGS_insecure)},
                .overrun = GetFlag(FLAGS_worker_overrun)},
      .requests = {.graph = {.nodes = GetFlag(FLAGS_max_nodes),
                             .inputs = GetFlag(FLAGS_max_inputs),
                             .list_depth = GetFlag(FLAGS_max_list_depth),
                             .list_length = GetFlag(FLAGS_max_list_length),
                             .name_length = GetFlag(FLAGS_max_name_length),
                             .rank = GetFlag(FLAGS_max_rank)},
                   .fields = GetFlag(FLAGS_max_fields),
                   .devices = GetFlag(FLAGS_max_devices),
                   .labels = GetFlag(FLAGS_max_labels),
                   .default_time_limit = GetFlag(FLAGS_time_limit),
                   .max_time_limit = GetFlag(FLAGS_max_time_limit),
                   .config_bytes = GetFlag(FLAGS_max_config_size).bytes,
                   .offers = GetFlag(FLAGS_max_offers),
                   .offer_nodes = GetFlag(FLAGS_max_offer_nodes)},
      .queue = {.jobs = GetFlag(FLAGS_max_queue_jobs),
                .bytes = GetFlag(FLAGS_max_queue_size).bytes,
                .jobs_per_tenant = GetFlag(FLAGS_max_tenant_jobs),
                .jobs_per_second = GetFlag(FLAGS_max_job_rate),
                .burst = GetFlag(FLAGS_max_job_burst)},
      .max_backlog_bytes = GetFlag(FLAGS_max_backlog_size).bytes,
      .shutdown_grace = GetFlag(FLAGS_shutdown_grace),
  };
}

absl::Status CheckAndServe(const ServerOptions& options) {
  const RequestLimits& limits = options.requests;
  const QueueLimits& queue = options.queue;
  const Security& security = options.listen.security;
  if (options.fleet.processes < 1) return Invalid("--workers must be at least 1");
  if (limits.default_time_limit <= absl::ZeroDuration() ||
      limits.default_time_limit > limits.max_time_limit) {
    return Invalid("--time_limit must be positive, and at most --max_time_limit");
  }
  if (!(queue.jobs_per_second > 0) || queue.burst < 1 || queue.jobs_per_tenant < 1) {
    return Invalid("--max_job_rate, --max_job_burst and --max_tenant_jobs must be positive");
  }
  if (options.store.lease < absl::Seconds(1)) return Invalid("--lease must be at least 1s");
  if (!security.certificate.empty() && security.authority.empty() && options.tokens_path.empty()) {
    return Invalid("--tls_cert needs --tokens or --tls_ca, to say who may call");
  }
  if (!options.metrics_address.empty() && !StaysOnThisMachine(options.metrics_address) &&
      !GetFlag(FLAGS_insecure_metrics)) {
    return Invalid("--metrics_listen is not loopback, and anyone who reaches it can read the ",
                   "metrics; pass --insecure_metrics to allow that");
  }
  return Serve(options);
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
  meshplan::StartLog(absl::GetFlag(FLAGS_log_level));
  const absl::Status status =
      rest.size() > 1 ? meshplan::Invalid("unexpected argument ", meshplan::Quoted(rest[1]))
                      : meshplan::CheckAndServe(meshplan::OptionsFromFlags());
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << "meshplan-server: " << status.message() << '\n';
  return EXIT_FAILURE;
}

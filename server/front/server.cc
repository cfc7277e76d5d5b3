#include "server/front/server.h"

#include <malloc.h>

#include <exception>
#include <iostream>
#include <memory>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/strings/match.h"
#include "core/base/status.h"
#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "prometheus/exposer.h"
#include "server/front/router.h"
#include "server/front/routes.h"
#include "server/rpc/health.pb.h"

namespace meshplan {
namespace {

constexpr absl::Duration kUpkeepInterval = absl::Seconds(2);

absl::StatusOr<std::unique_ptr<Database>> OpenDatabase(const StoreOptions& options) {
  return absl::StrContains(options.location, "://")
             ? OpenPostgres(options.location)
             : OpenSqlite(options.location, options.max_bytes);
}

absl::StatusOr<std::unique_ptr<prometheus::Exposer>> Expose(const std::string& address,
                                                            const Metrics& metrics) {
  if (address.empty()) return nullptr;
  try {
    auto exposer = std::make_unique<prometheus::Exposer>(address, /*num_threads=*/1);
    exposer->RegisterCollectable(metrics.registry);
    return exposer;
  } catch (const std::exception&) {
    return absl::UnavailableError(absl::StrCat("cannot serve metrics on ", Quoted(address),
                                               ": it is in use, or is not HOST:PORT"));
  }
}

std::vector<Route> AllRoutes(const Backend& backend) {
  std::vector<Route> all;
  for (const auto& routes : {PlanningRoutes, OperationRoutes, CatalogRoutes}) {
    for (Route& route : routes(backend)) all.push_back(std::move(route));
  }
  return all;
}

void Maintain(const Backend& backend, Authenticator& authenticator, const StoreOptions& options) {
  absl::Status status = authenticator.Load();
  status.Update(backend.records.Maintain());
  status.Update(backend.ledger.Expire(options.operation_retention));
  if (!status.ok()) LOG_EVERY_N_SEC(WARNING, 60) << status.message();
  malloc_trim(0);  // Else one large request would keep its memory for months.
}

}  // namespace

absl::Status Serve(ServerOptions options) {
  Metrics metrics;
  Authenticator authenticator(options.tokens_path, !options.listen.security.authority.empty());
  RETURN_IF_ERROR(authenticator.Load());
  if (!authenticator.is_open()) {
    options.listen.security.gate = [&](std::string_view method, const Credentials& proof) {
      return CheckAtGate(authenticator, metrics, method, proof);
    };
  }
  ASSIGN_OR_RETURN(const auto exposer, Expose(options.metrics_address, metrics));

  ASSIGN_OR_RETURN(const std::unique_ptr<Database> database, OpenDatabase(options.store));
  Records records(*database, options.store.max_bytes, metrics);
  Ledger ledger(*database, records, options.store.lease);
  ASSIGN_OR_RETURN(const std::unique_ptr<Fleet> fleet, Fleet::Start(options.fleet, metrics));
  Results results(records, fleet->build(), options.store.quarantine);
  JobBoard board(options.queue, options.fleet.processes, metrics);
  Watchers watchers(ledger, records, board, Scheduler::kPollInterval);
  Scheduler scheduler(board, ledger, *fleet, results, [&] { watchers.Wake(); });
  const Backend backend{options.requests, records,  ledger, results, board,
                        scheduler,        watchers, metrics};
  records.Maintain().IgnoreError();
  const Ticker upkeep(kUpkeepInterval, [&] { Maintain(backend, authenticator, options.store); });

  Router router(AllRoutes(backend), authenticator, options.max_backlog_bytes, metrics);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  google::protobuf::LinkMessageReflection<grpc::health::v1::HealthCheckRequest>();
  ASSIGN_OR_RETURN(const std::unique_ptr<Listener> listener,
                   Listener::Start(options.listen, router.services(), "meshplan.v1.Planner"));
  if (exposer != nullptr) {
    const std::string& address = options.metrics_address;
    std::cout << "metrics on " << address.substr(0, address.rfind(':')) << ':'
              << exposer->GetListeningPorts().front() << '\n'
              << std::flush;
  }
  const Ticker readiness(Scheduler::kPollInterval, [&] {
    metrics.ready.Set(listener->SetReady(scheduler.ReachesDatabase()));
  });

  const bool callers_remain = listener->WaitForStop();
  board.Drain(absl::Now() + (callers_remain ? options.shutdown_grace : absl::ZeroDuration()));
  watchers.Close();
  return absl::OkStatus();
}

}  // namespace meshplan

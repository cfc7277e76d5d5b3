// A scheduler's question: on which of these free clusters does a stored graph train at the least
// cost?
//
//     MESHPLAN_SERVER=HOST:PORT example_scheduler JOB FINGERPRINT h100-80gb:1x8 h100-80gb:4x8

#include <iostream>
#include <limits>
#include <string>
#include <vector>

#include "meshplan/client.h"

namespace {

namespace v1 = meshplan::v1;

absl::Status Schedule(const std::string& job, const std::string& fingerprint,
                      const std::vector<std::string>& clusters) {
  const auto client = meshplan::Client::Create(meshplan::ClientOptions::FromEnvironment());
  if (!client.ok()) return client.status();
  v1::PlanRequest request;
  request.set_graph_fingerprint(fingerprint);

  // All searches start before any is awaited, so that the server's workers share them.
  std::vector<std::string> operations;
  for (const std::string& cluster : clusters) {
    request.set_cluster(cluster);
    const absl::StatusOr<std::string> name = client->StartPlan(request);
    if (!name.ok()) return name.status();
    operations.push_back(*name);
  }

  request.clear_cluster();
  double least = std::numeric_limits<double>::infinity();
  for (size_t i = 0; i < clusters.size(); ++i) {
    const absl::StatusOr<v1::PlanResponse> response = client->AwaitPlan(operations[i]);
    if (const auto budget = meshplan::SmallestBudget(response.status())) {
      std::cout << clusters[i] << " is too small: each device needs " << *budget << " bytes\n";
      continue;
    }
    if (!response.ok()) return response.status();
    const v1::Plan& plan = response->plan();
    const double cost =
        plan.step_seconds() * plan.cluster().nodes() * plan.cluster().devices_per_node();
    std::cout << clusters[i] << " takes " << cost << " device seconds a step\n";
    if (cost < least) {
      least = cost;
      request.set_cluster(clusters[i]);
    }
  }
  if (!request.has_cluster()) return absl::FailedPreconditionError("it fits on none of them");

  // This comes from the store. The label keeps the plan there, for the job's launcher to find.
  (*request.mutable_labels())["job"] = job;
  const absl::StatusOr<v1::PlanResponse> chosen = client->Plan(request);
  if (chosen.ok())
    std::cout << "run plan " << chosen->plan().id() << " on " << request.cluster() << '\n';
  return chosen.status();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 4) {
    std::cerr << "usage: example_scheduler JOB FINGERPRINT CLUSTER...\n";
    return 2;
  }
  const absl::Status status = Schedule(argv[1], argv[2], {argv + 3, argv + argc});
  if (status.ok()) return 0;
  std::cerr << absl::StatusCodeToString(status.code()) << ": " << status.message() << '\n';
  return 1;
}

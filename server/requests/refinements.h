// Learns from each tenant's reported runs how far the profile of a cluster is off.
// docs/schedulers.md gives the rules. Only times are refined, so no report changes what a plan
// promises for memory.

#ifndef MESHPLAN_SERVER_REQUESTS_REFINEMENTS_H_
#define MESHPLAN_SERVER_REQUESTS_REFINEMENTS_H_

#include <chrono>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "meshplan/v1/catalog.pb.h"
#include "server/store/records.h"

namespace meshplan {

// Thread-safe.
class Refinements {
 public:
  explicit Refinements(Records& records) : records_(records) {}

  // Keeps a run of the stored plan as a sample of its cluster, unless it says nothing about that.
  absl::Status Learn(const Address& plan, const v1::Run& run);

  // For any number of the cluster's nodes. Nothing if too few recent runs agree. A run that another
  // replica has learned from may take a second to count.
  absl::StatusOr<std::optional<v1::Refinement>> Of(std::string_view tenant,
                                                   const v1::Cluster& cluster);

 private:
  void Forget();  // With the mutex held.

  Records& records_;
  std::mutex mutex_;
  // By tenant and subject. All are dropped together, since callers make up clusters.
  absl::flat_hash_map<std::pair<std::string, std::string>, std::optional<v1::Refinement>> known_;
  std::chrono::steady_clock::time_point forgotten_at_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_REQUESTS_REFINEMENTS_H_

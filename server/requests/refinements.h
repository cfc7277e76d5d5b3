// Learns from each tenant's reported runs how far the profile of a cluster is off.
// docs/schedulers.md gives the rules. Only times are refined, so no report changes what a plan
// promises for memory.

#ifndef MESHPLAN_SERVER_REQUESTS_REFINEMENTS_H_
#define MESHPLAN_SERVER_REQUESTS_REFINEMENTS_H_

#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "meshplan/v1/catalog.pb.h"
#include "server/store/records.h"

namespace meshplan {

// Keeps a run of the stored plan as a sample of its cluster, unless it says nothing about that.
absl::Status LearnFromRun(Records& records, const Address& plan, const v1::Run& run);

// For any number of the cluster's nodes. Nothing if too few recent runs agree.
absl::StatusOr<std::optional<v1::Refinement>> RefinementOf(Records& records,
                                                           std::string_view tenant,
                                                           const v1::Cluster& cluster);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_REQUESTS_REFINEMENTS_H_

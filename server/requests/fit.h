// The RPC `Fit`, which plans a graph for each size of a cluster.

#ifndef MESHPLAN_SERVER_REQUESTS_FIT_H_
#define MESHPLAN_SERVER_REQUESTS_FIT_H_

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "meshplan/v1/planner.pb.h"
#include "server/requests/answer.h"
#include "server/requests/request.h"

namespace meshplan {

// `Fit` is one ordinary request to plan for each size of cluster, so it shares their jobs and their
// stored results. These are those requests, smallest first.
absl::StatusOr<std::vector<Request>> ReadRequests(const v1::FitRequest& given,
                                                  std::string_view tenant,
                                                  const RequestLimits& limits);

// What has come of one of them.
struct SizeOutcome {
  int devices = 0, nodes = 0;
  absl::StatusOr<Answer> answer = absl::UnknownError("it has not been answered");
};

// A size without a plan has no row. If none has one, the error is that of the largest.
absl::StatusOr<v1::FitResponse> Tabulate(absl::Span<const SizeOutcome> outcomes);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_REQUESTS_FIT_H_

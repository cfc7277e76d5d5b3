// The job of `Choose`. It surveys each offer, and then plans its sizes from the cheapest on, but
// for those that by the survey cannot beat a plan that it has, or meet the deadline. Surveys and
// plans are ordinary requests, so it shares their stored results with other calls, and an
// interrupted choice goes on where it was.

#ifndef MESHPLAN_SERVER_JOBS_CHOICE_H_
#define MESHPLAN_SERVER_JOBS_CHOICE_H_

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/requests/answer.h"
#include "server/requests/request.h"
#include "server/requests/results.h"

namespace meshplan {

// `solve` answers a request from the store, or else computes and stores it. The summary of
// its answer is enough.
absl::StatusOr<Answer> Choose(const Request& request, Results& results,
                              absl::FunctionRef<absl::StatusOr<Answer>(const Request&)> solve);

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_JOBS_CHOICE_H_

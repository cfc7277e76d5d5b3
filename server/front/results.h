#ifndef MESHPLAN_SERVER_FRONT_RESULTS_H_
#define MESHPLAN_SERVER_FRONT_RESULTS_H_

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/front/request.h"
#include "server/front/store.h"
#include "server/worker/worker.pb.h"

namespace meshplan {

// Which stored result answers which request. A failing store costs time, but never an answer.
// Thread-safe.
class Results {
 public:
  // Only results of this build answer requests. Plans of any build open by their id.
  Results(Store& store, const worker::Build& build);

  std::optional<worker::Result> Find(const Request& request);

  // Stores what a worker computed, and returns it as the caller gets it.
  worker::Result Keep(const Request& request, worker::Result result);

  absl::StatusOr<v1::Plan> GetPlan(std::string_view id, bool with_program);

 private:
  std::string Key(const Request& request, bool cut_short) const;

  Store& store_;
  const std::string build_;
};

}  // namespace meshplan

#endif  // MESHPLAN_SERVER_FRONT_RESULTS_H_

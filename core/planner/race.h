#ifndef MESHPLAN_CORE_PLANNER_RACE_H_
#define MESHPLAN_CORE_PLANNER_RACE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "core/planner/lookahead.h"
#include "core/planner/memo.h"
#include "core/planner/mesh_planner.h"
#include "core/planner/outlook.h"

namespace meshplan {

// The arrangements that a workload may run in, and their planners. It refers to the workload, and
// candidates point into it.
class Field {
 public:
  explicit Field(Workload& workload) : workload_(workload), outlook_(workload) {}

  const PlanOptions& options() const { return workload_.options(); }
  const Outlook& outlook() const { return outlook_; }

  // It has a pipeline and accumulates only if it must. These get the benefit of the doubt, since
  // the outlook knows little about odd models.
  bool IsPlain(const Arrangement& arrangement) const;

  // Null if the model cannot run in an arrangement that nobody asked for. Thread-safe.
  absl::StatusOr<MeshPlanner*> PlannerOf(const Arrangement& arrangement);

 private:
  Workload& workload_;
  const Outlook outlook_;
  Memo<Arrangement, absl::StatusOr<std::unique_ptr<MeshPlanner>>> planners_;
};

// An arrangement that was searched.
struct Entrant {
  Arrangement arrangement;
  double guessed_seconds = 0;
  std::optional<Candidate> best;    // Within the budget.
  std::optional<Candidate> outrun;  // One so far behind an earlier entrant that its search ended.

  const std::optional<Candidate>& shown() const { return best ? best : outrun; }
};

struct Standings {
  std::vector<Entrant> entrants;
  std::optional<Candidate> best;
};

// Runs the joint search in the plain arrangements that are not far behind, and then in others for
// as long as they promise more. The remaining plain ones are the last resort.
absl::StatusOr<Standings> Race(Field& field, int64_t budget, Deadline& deadline,
                               Lookahead& lookahead, const SearchObserver& observe = {});

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PLANNER_RACE_H_

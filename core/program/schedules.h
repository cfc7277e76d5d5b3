// A schedule is the order in which a pipeline runs its passes: one function that writes the actions
// of a mesh. To add one, write that function and give it a row in the table in schedules.cc.

#ifndef MESHPLAN_CORE_PROGRAM_SCHEDULES_H_
#define MESHPLAN_CORE_PROGRAM_SCHEDULES_H_

#include <cstdint>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "core/program/actions.h"

namespace meshplan {

// Each mesh has equally many stages. Several micro-batches in a pipeline are at least as many as
// the meshes, and a multiple of them if a mesh has several stages.
struct PipelineShape {
  int meshes = 1, stages = 1, micro_batches = 1;

  // Otherwise no two passes can run at once, and every schedule gives the same order.
  bool overlaps() const { return meshes > 1 && micro_batches > 1; }
};

// The limit on stages times micro-batches, since a plan lists each pass.
inline constexpr int64_t kMaxPasses = 1 << 20;

struct PipelineSchedule {
  std::string_view name;
  // One mesh's passes, receives and exchanges, for a shape that overlaps. It need not number the
  // micro-batches, and may list receives that have no sender and exchanges with nothing queued.
  Actions (*write)(const PipelineShape&, int mesh);
  bool interleaves = false;  // It can run several stages on each mesh.
  bool is_searched = false;  // It is tried in place of the default, unless a request names one.
  bool folds = false;        // Each mesh has two stages, as `MeshOfStage` says.
};

absl::Span<const PipelineSchedule> Schedules();
const PipelineSchedule& DefaultSchedule();
const PipelineSchedule& FoldingSchedule();

// By its name in any case.
absl::StatusOr<const PipelineSchedule*> FindSchedule(std::string_view name);

Actions ActionsOf(const PipelineSchedule& schedule, const PipelineShape& shape, int mesh);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_PROGRAM_SCHEDULES_H_

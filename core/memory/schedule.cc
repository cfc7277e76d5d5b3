#include "core/memory/schedule.h"

#include <algorithm>
#include <utility>

namespace meshplan {
namespace {

// After some forwards, a mesh alternates one backward and one forward.
std::vector<StepAction> AlternatingActions(int meshes, int mesh, int micro_batches) {
  std::vector<StepAction> actions;
  const auto add = [&](bool is_backward, int batch) {
    for (bool only_receives : {true, false}) {
      actions.push_back({mesh, is_backward, batch, batch == micro_batches - 1, only_receives});
    }
  };
  int started = 0;
  for (int batch = 0; batch < micro_batches; ++batch) {
    while (started < std::min(batch + meshes - mesh, micro_batches)) add(false, started++);
    add(true, batch);
  }
  return actions;
}

// A single micro-batch goes forward through all stages, and then back.
std::vector<StepAction> SequentialActions(int meshes, int mesh, int stages) {
  std::vector<StepAction> actions;
  for (bool is_backward : {false, true}) {
    for (int own = mesh; own < stages; own += meshes) {
      const int stage = is_backward ? stages - meshes + 2 * mesh - own : own;
      for (bool only_receives : {true, false}) {
        actions.push_back({stage, is_backward, 0, true, only_receives});
      }
    }
  }
  return actions;
}

// Interleaved 1F1B runs in time slots, and what a mesh computes in one is received at its end.
// Two meshes with two stages each, by stage and micro-batch:
//
//   F0a F0b F2a F2b  .   .  F0c B2a F0d B2b F2c B0a ...
//    .  F1a F1b  .  F3a B3a F3b B3b F1c B1a F1d B1b ...
struct Interleaving {
  int meshes, stages, micro_batches;

  int Slot(int stage, bool is_backward, int batch) const {
    const int mesh = stage % meshes, later_meshes = meshes - 1 - mesh;
    const int earlier_stages = (is_backward ? stages - 1 - stage : stage) / meshes;
    // Micro-batches go through a mesh's stages in rounds of `meshes`.
    const int turn = batch / meshes * stages + earlier_stages * meshes + batch % meshes;
    const int warm_up = stages - meshes + 2 * later_meshes, steady = stages + 2 * later_meshes;
    if (is_backward) return steady + 2 * turn + 1;
    return turn < warm_up ? mesh + turn : steady + 2 * (turn - warm_up);
  }

  std::vector<StepAction> Actions(int mesh) const {
    std::vector<std::pair<int, StepAction>> timed;  // In halves of a slot.
    for (int stage = mesh; stage < stages; stage += meshes) {
      for (int batch = 0; batch < micro_batches; ++batch) {
        for (bool is_backward : {false, true}) {
          StepAction action = {stage, is_backward, batch, batch == micro_batches - 1};
          timed.emplace_back(2 * Slot(stage, is_backward, batch), action);
          const int sender = is_backward ? stage + 1 : stage - 1;
          if (sender < 0 || sender == stages) continue;
          action.only_receives = true;
          timed.emplace_back(2 * Slot(sender, is_backward, batch) + 1, action);
        }
      }
    }
    std::ranges::sort(timed, {}, &std::pair<int, StepAction>::first);
    std::vector<StepAction> actions;
    actions.reserve(timed.size());
    for (const auto& [time, action] : timed) actions.push_back(action);
    return actions;
  }
};

}  // namespace

std::vector<StepAction> ActionsOf(const Program& program, int mesh, int most) {
  const int meshes = program.schedule.meshes, stages = static_cast<int>(program.stages.size());
  const int micro_batches = std::min(program.schedule.micro_batches, most);
  if (micro_batches == 1) return SequentialActions(meshes, mesh, stages);
  if (stages == meshes) return AlternatingActions(meshes, mesh, micro_batches);
  return Interleaving{meshes, stages, micro_batches}.Actions(mesh);
}

std::vector<StepAction> DistinctActionsOf(const Program& program, int mesh) {
  const int meshes = program.schedule.meshes;
  return ActionsOf(program, mesh, program.stages.size() == meshes ? meshes - mesh + 2 : 4 * meshes);
}

}  // namespace meshplan

#include "core/lowering/schedules.h"

#include <deque>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/container/inlined_vector.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "core/base/status.h"

namespace meshplan {
namespace {

using enum Action::Kind;

Action ReceiveFor(const Action& pass) {
  return {pass.is_backward() ? kReceiveGradient : kReceiveInput, pass.stage};
}

// Each pass receives its input just before it runs, together with the send of the pass before.
Actions ReceivingLate(const Actions& passes) {
  Actions actions;
  for (const Action& pass : passes)
    actions.insert(actions.end(), {ReceiveFor(pass), {kExchange}, pass});
  actions.push_back({kExchange});
  return actions;
}

// Each micro-batch goes forward through all stages and back before the next starts.
Actions Sequential(const PipelineShape& shape, int mesh) {
  Actions actions;
  const auto add = [&](Action pass) {
    actions.insert(actions.end(), {ReceiveFor(pass), {kExchange}, pass, {kExchange}});
  };
  const int last = shape.stages - shape.meshes + mesh;
  for (int batch = 0; batch < shape.micro_batches; ++batch) {
    for (int stage = mesh; stage <= last; stage += shape.meshes) add({kForward, stage});
    for (int stage = last; stage >= mesh; stage -= shape.meshes) add({kBackward, stage});
  }
  return actions;
}

// Narayanan et al. 2021. All meshes count the same time slots, and what one computes in a slot is
// exchanged at its end. Two meshes with two stages each, by stage and micro-batch:
//
//     F0a F0b F2a F2b  .   .  F0c B2a F0d B2b F2c B0a ...
//      .  F1a F1b  .  F3a B3a F3b B3b F1c B1a F1d B1b ...
Actions Interleaved(const PipelineShape& shape, int mesh) {
  const auto [meshes, stages, micro_batches] = shape;
  const auto slot_of = [=](int stage, bool is_backward, int batch) {
    const int later_meshes = meshes - 1 - stage % meshes;
    const int earlier_stages = (is_backward ? stages - 1 - stage : stage) / meshes;
    // Micro-batches go through a mesh's stages in rounds of `meshes`.
    const int turn = batch / meshes * stages + earlier_stages * meshes + batch % meshes;
    const int warm_up = stages - meshes + 2 * later_meshes, steady = stages + 2 * later_meshes;
    if (is_backward) return steady + 2 * turn + 1;
    return turn < warm_up ? stage % meshes + turn : steady + 2 * (turn - warm_up);
  };
  std::vector<absl::InlinedVector<Action, 3>> slots(slot_of(0, true, micro_batches - 1) + 1);
  for (Action::Kind kind : {kForward, kBackward, kReceiveInput, kReceiveGradient}) {
    for (Action action = {kind, mesh}; action.stage < stages; action.stage += meshes) {
      const int timed = action.stage + (action.is_pass() ? 0 : action.is_backward() ? 1 : -1);
      for (int batch = 0; batch < micro_batches && 0 <= timed && timed < stages; ++batch) {
        slots[slot_of(timed, action.is_backward(), batch)].push_back(action);
      }
    }
  }
  Actions actions;
  for (const auto& slot : slots) {
    actions.insert(actions.end(), slot.begin(), slot.end());
    actions.push_back({kExchange});
  }
  return actions;
}

// A stage has a micro-batch in flight for itself and for each stage after it.
Actions OneForwardOneBackward(const PipelineShape& shape, int mesh) {
  if (shape.stages > shape.meshes) return Interleaved(shape, mesh);
  const int in_flight = shape.meshes - mesh;
  Actions passes(in_flight, {kForward, mesh});
  for (int batch = 0; batch < shape.micro_batches; ++batch) {
    passes.push_back({kBackward, mesh});
    if (batch + in_flight < shape.micro_batches) passes.push_back({kForward, mesh});
  }
  return ReceivingLate(passes);
}

// Huang et al. 2019. All forwards come before the first backward, so all micro-batches are in
// flight.
Actions GPipe(const PipelineShape& shape, int mesh) {
  Actions passes(shape.micro_batches, {kForward, mesh});
  passes.insert(passes.end(), shape.micro_batches, {kBackward, mesh});
  return ReceivingLate(passes);
}

// ZB-H1 of Qi et al. 2023, which is 1F1B with backward in two passes. A mesh sends its input's
// gradient before it computes its weights'. It lets as many of those wait as there are meshes
// before it, and catches up while these finish. The third of three meshes:
//
//     Fa Ba Fb Bb Fc Bc Wa Fd Bd Wb Wc Wd
Actions ZeroBubble(const PipelineShape& shape, int mesh) {
  Actions actions;
  std::deque<Action> waiting;
  for (const Action& action : OneForwardOneBackward(shape, mesh)) {
    actions.push_back(action);
    if (action.kind == kBackward && mesh > 0) waiting.push_back({kBackwardWeights, action.stage});
    if (action.kind != kExchange || waiting.size() <= mesh) continue;
    actions.push_back(waiting.front());
    waiting.pop_front();
  }
  actions.insert(actions.end(), waiting.begin(), waiting.end());
  return actions;
}

// The first is the default.
constexpr PipelineSchedule kSchedules[] = {
    {.name = "1F1B", .write = OneForwardOneBackward, .interleaves = true},
    {.name = "ZeroBubble", .write = ZeroBubble, .interleaves = true, .is_searched = true},
    {.name = "GPipe", .write = GPipe},
};

// Leaves out receives that have no sender, and exchanges with nothing queued.
Actions WithoutEmptyTransfers(const Actions& written, int stages) {
  Actions actions;
  bool is_queued = false;
  for (const Action& action : written) {
    const bool transfers = action.peer(stages).has_value();
    if (action.kind == kExchange ? std::exchange(is_queued, false) : transfers || action.is_pass())
      actions.push_back(action);
    is_queued |= transfers;
  }
  return actions;
}

// A later mesh is idle when a step starts and when it ends. Were it to gather and reduce inside its
// passes, the other meshes would wait for that, each in turn.
void GatherAndReduceWhileIdle(const PipelineShape& shape, int mesh, Actions& actions) {
  for (int stage = shape.stages - shape.meshes + mesh; stage >= mesh; stage -= shape.meshes) {
    actions.insert(actions.begin(), {kGather, stage});
    actions.push_back({kReduce, stage});
  }
}

// An exchange runs beside the passes after it, until one reads what it receives or the next begins.
Actions WithWaits(const Actions& numbered) {
  Actions actions, queued, started;  // Of the last two, the receives.
  bool is_running = false;
  for (const Action& action : numbered) {
    const bool reads = (action.kind == kForward || action.kind == kBackward) &&
                       absl::c_any_of(started, [&](const Action& receive) {
                         return receive.is_backward() == action.is_backward() &&
                                receive.stage == action.stage &&
                                receive.micro_batch == action.micro_batch;
                       });
    if ((reads || action.kind == kExchange) && std::exchange(is_running, false))
      actions.push_back({kWait});
    actions.push_back(action);
    if (action.is_receive()) queued.push_back(action);
    if (action.kind != kExchange) continue;
    started = std::exchange(queued, {});
    is_running = true;
  }
  if (is_running) actions.push_back({kWait});
  return actions;
}

}  // namespace

absl::Span<const PipelineSchedule> Schedules() { return kSchedules; }

const PipelineSchedule& DefaultSchedule() { return kSchedules[0]; }

absl::StatusOr<const PipelineSchedule*> FindSchedule(std::string_view name) {
  std::vector<std::string_view> names;
  for (const PipelineSchedule& schedule : kSchedules) {
    if (absl::EqualsIgnoreCase(name, schedule.name)) return &schedule;
    names.push_back(schedule.name);
  }
  return Invalid("schedule is ", Quoted(name), ", but must be one of ", absl::StrJoin(names, ", "));
}

Actions ActionsOf(const PipelineSchedule& schedule, const PipelineShape& shape, int mesh) {
  const auto write = shape.overlaps() ? schedule.write : Sequential;
  Actions actions = WithoutEmptyTransfers(write(shape, mesh), shape.stages);
  if (shape.overlaps() && mesh > 0) GatherAndReduceWhileIdle(shape, mesh, actions);
  return WithWaits(Numbered(std::move(actions)));
}

}  // namespace meshplan

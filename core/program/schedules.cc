#include "core/program/schedules.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <ranges>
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
Actions Sequential(const PipelineShape& shape, const std::vector<int>& stages) {
  Actions actions;
  const auto add = [&](Action pass) {
    actions.insert(actions.end(), {ReceiveFor(pass), {kExchange}, pass});
    if (!absl::c_linear_search(stages, pass.peer(shape.stages))) actions.push_back({kExchange});
  };
  for (int batch = 0; batch < shape.micro_batches; ++batch) {
    for (int stage : stages) add({kForward, stage});
    for (int stage : std::views::reverse(stages)) add({kBackward, stage});
  }
  return actions;
}

// What a mesh does in each of the time slots that all count alike: its pass, and then its receives
// for what others compute in that slot.
using Slots = std::vector<absl::InlinedVector<Action, 3>>;

Actions ExchangingAfterEach(const Slots& slots) {
  Actions actions;
  for (const auto& slot : slots) {
    actions.insert(actions.end(), slot.begin(), slot.end());
    actions.push_back({kExchange});
  }
  return actions;
}

// Narayanan et al. 2021. Two meshes with two stages each, by stage and micro-batch:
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
  Slots slots(slot_of(0, true, micro_batches - 1) + 1);
  for (Action::Kind kind : {kForward, kBackward, kReceiveInput, kReceiveGradient}) {
    for (Action action = {kind, mesh}; action.stage < stages; action.stage += meshes) {
      const int timed = action.stage + (action.is_pass() ? 0 : action.is_backward() ? 1 : -1);
      for (int batch = 0; batch < micro_batches && 0 <= timed && timed < stages; ++batch) {
        slots[slot_of(timed, action.is_backward(), batch)].push_back(action);
      }
    }
  }
  return ExchangingAfterEach(slots);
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

// A mesh's passes through its two stages in a V. It has at least enough micro-batches to fill that.
Actions PassesInV(const PipelineShape& shape, int mesh) {
  const int down = mesh, up = shape.stages - 1 - mesh, later = shape.meshes - mesh;
  const int count = std::max(shape.micro_batches, shape.stages - 1);
  const auto forward = [](int stage) { return Action{kForward, stage}; };
  const auto inputs = [](int stage) { return Action{kBackward, stage}; };
  const auto weights = [](int stage) { return Action{kBackwardWeights, stage}; };
  Actions passes;
  const auto repeat = [&](int times, const Actions& period) {
    for (int i = 0; i < times; ++i) passes.insert(passes.end(), period.begin(), period.end());
  };
  const Actions turn = {forward(up), inputs(up), weights(up)};
  Actions steady = {inputs(down), weights(down)};
  steady.insert(steady.end(), turn.begin(), turn.end());
  const int ahead = later + shape.meshes - 1;  // Forwards of `down` before its first backward.
  repeat(ahead - mesh, {forward(down)});
  repeat(mesh, {forward(up), forward(down)});
  repeat(later, turn);
  for (int batch = 0; batch < count - shape.meshes; ++batch) {
    repeat(ahead + batch < count, {forward(down)});
    repeat(1, steady);
  }
  repeat(mesh, {inputs(down), inputs(up)});
  repeat(later, {inputs(down), weights(down)});
  repeat(mesh, {weights(up), weights(down)});
  return Numbered(std::move(passes));
}

// ZB-V of Qi et al. 2024. The second round of stages goes back through the meshes, so all hold
// equally many activations. If its three kinds of passes take equally long, a mesh that has started
// never waits. Two meshes, with the weights' passes in lower case:
//
//     F0a F0b F0c F3a B3a w3a F3b B3b w3b B0a w0a F3c B3c w3c B0b w0b B0c w0c
//      .  F1a F2a F1b F2b B2a w2a F1c B1a w1a F2c B2b w2b B1b B2c B1c w1b w2c w1c
Actions ZeroBubbleInV(const PipelineShape& shape, int mesh) {
  Slots slots(6 * std::max(shape.micro_batches, shape.stages) + shape.meshes);
  for (int other = std::max(mesh - 1, 0); other < std::min(mesh + 2, shape.meshes); ++other) {
    for (int time = other; const Action& pass : PassesInV(shape, other)) {
      auto& slot = slots[time++];
      if (pass.micro_batch >= shape.micro_batches) continue;
      if (other == mesh) slot.insert(slot.begin(), {pass.kind, pass.stage});
      const std::optional<int> reader = pass.peer(shape.stages);
      if (reader && MeshOfStage(*reader, shape.meshes, /*folds=*/true) == mesh)
        slot.push_back(ReceiveFor({pass.kind, *reader}));
    }
  }
  return ExchangingAfterEach(slots);
}

// The first is the default.
constexpr PipelineSchedule kSchedules[] = {
    {.name = "1F1B", .write = OneForwardOneBackward, .interleaves = true},
    {.name = "ZeroBubble", .write = ZeroBubble, .interleaves = true, .is_searched = true},
    {.name = "ZeroBubbleV",
     .write = ZeroBubbleInV,
     .interleaves = true,
     .is_searched = true,
     .folds = true},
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
// passes, the other meshes would wait for that, each in turn. The first reduces late only if it has
// deferred gradients to wait for.
void GatherAndReduceWhileIdle(int mesh, const std::vector<int>& stages, Actions& actions) {
  const bool defers = std::ranges::count(actions, kBackwardWeights, &Action::kind) > 0;
  for (int stage : std::views::reverse(stages)) {
    if (mesh > 0) actions.insert(actions.begin(), {kGather, stage});
    if (mesh > 0 || defers) actions.push_back({kReduce, stage});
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

const PipelineSchedule& FoldingSchedule() {
  return *std::ranges::find_if(kSchedules, &PipelineSchedule::folds);
}

absl::StatusOr<const PipelineSchedule*> FindSchedule(std::string_view name) {
  std::vector<std::string_view> names;
  for (const PipelineSchedule& schedule : kSchedules) {
    if (absl::EqualsIgnoreCase(name, schedule.name)) return &schedule;
    names.push_back(schedule.name);
  }
  return Invalid("schedule is ", Quoted(name), ", but must be one of ", absl::StrJoin(names, ", "));
}

Actions ActionsOf(const PipelineSchedule& schedule, const PipelineShape& shape, int mesh) {
  const std::vector<int> stages = StagesOfMesh(mesh, shape.stages, shape.meshes, schedule.folds);
  Actions actions = WithoutEmptyTransfers(
      shape.overlaps() ? schedule.write(shape, mesh) : Sequential(shape, stages), shape.stages);
  if (shape.overlaps()) GatherAndReduceWhileIdle(mesh, stages, actions);
  return WithWaits(Numbered(std::move(actions)));
}

}  // namespace meshplan

#include "core/planner/cost/step_time.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "absl/log/check.h"

namespace meshplan {
namespace {

constexpr int kMostListedPasses = 4096;  // More would be too thin to see.

Period::Pass PassOf(const Action& action) {
  if (action.kind == Action::kGather) return Period::kGather;
  if (action.kind == Action::kReduce) return Period::kReduce;
  if (action.kind == Action::kBackwardWeights) return Period::kBackwardWeights;
  return action.is_backward() ? Period::kBackward : Period::kForward;
}

class StepClock {
 public:
  // It lists the activities if it is given a place for them.
  StepClock(const Schedule& schedule, const TimedActions& timed, std::vector<Activity>* activities)
      : schedule_(schedule),
        timed_(timed),
        activities_(activities),
        stages_(static_cast<int>(timed.send_seconds.size())),
        meshes_(schedule.meshes),
        posted_(stages_) {}

  StepTime Run() && {
    for (int mesh = 0; mesh < meshes_.size(); ++mesh) {
      Work(timed_.prologues[mesh], {.mesh = mesh, .pass = Period::kPrologue});
    }
    for (bool has_moved = true; std::exchange(has_moved, false);) {
      for (int mesh = 0; mesh < meshes_.size(); ++mesh) {
        const Actions& actions = schedule_.actions[mesh];
        for (size_t& at = meshes_[mesh].next; at < actions.size() && Act(mesh, actions[at]); ++at) {
          has_moved = true;
        }
      }
    }
    WaitForAll();
    for (int mesh = 0; mesh < meshes_.size(); ++mesh) {
      CHECK_EQ(meshes_[mesh].next, schedule_.actions[mesh].size()) << "the schedule would hang";
      Work(timed_.updates[mesh], {.mesh = mesh, .pass = Period::kUpdate});
    }
    WaitForAll();
    return std::ranges::min(
               meshes_, {},
               [](const MeshClock& each) { return each.time.by_kind.pipeline_seconds; })
        .time;
  }

 private:
  struct MeshClock {
    double host = 0, device = 0;  // The device is never ahead of the work that the host has queued.
    StepTime time;
    size_t next = 0;          // Of its actions.
    Actions queued, started;  // The passes that send, and the receives.
    double started_at = 0;
  };

  // Returns false if it must wait for a mesh that has not come so far yet.
  bool Act(int index, const Action& action) {
    MeshClock& mesh = meshes_[index];
    if (action.kind == Action::kWait) return Wait(index);
    if (action.kind == Action::kExchange) {
      mesh.started = std::exchange(mesh.queued, {});
      mesh.started_at = mesh.device;
      for (const Action& each : mesh.started)
        Posted(each, each.is_receive()).push_back(mesh.device);
      return true;
    }
    if (!action.is_receive())
      Work(timed_.actions.at(TimedActions::KeyOf(action)), Of(index, action));
    if (action.peer(stages_)) mesh.queued.push_back(action);
    return true;
  }

  bool Wait(int index) {
    MeshClock& mesh = meshes_[index];
    double end = 0;
    for (const Action& each : mesh.started) {
      const std::vector<double>& other = Posted(each, !each.is_receive());
      if (other.size() <= each.micro_batch) return false;
      end = std::max(end, std::max(mesh.started_at, other[each.micro_batch]) +
                              timed_.send_seconds[BorderOf(each)]);
    }
    List(Of(index, mesh.started.front()), Activity::kPipeline, mesh.started_at, end);
    WaitUntil(end, mesh);
    return true;
  }

  // Of the two stages that a transfer lies between, the later.
  int BorderOf(const Action& action) const { return std::max(action.stage, *action.peer(stages_)); }

  // By micro-batch, when one end of such transfers has started them.
  std::vector<double>& Posted(const Action& action, bool by_receiver) {
    return posted_[BorderOf(action)][action.is_backward()][by_receiver];
  }

  static void WaitUntil(double seconds, MeshClock& mesh) {
    mesh.time.by_kind.pipeline_seconds += std::max(seconds - mesh.device, 0.0);
    mesh.device = std::max(mesh.device, seconds);
  }

  void WaitForAll() {
    const double end = std::ranges::max_element(meshes_, {}, &MeshClock::device)->device;
    for (MeshClock& mesh : meshes_) WaitUntil(end, mesh);
  }

  void Work(const TimedAction& timed, const Activity& what) {
    MeshClock& mesh = meshes_[what.mesh];
    const double busy_until = mesh.device + timed.clocks.busy;
    const double end = std::max(busy_until, mesh.host + timed.clocks.finish);
    List(what, Activity::kHost, mesh.host, mesh.host + timed.clocks.host);
    List(what, Activity::kCompute, mesh.device, end);
    if (activities_ != nullptr && (what.micro_batch == 0 || what.micro_batch + 1 == count()))
      ListSpans(timed, what, mesh.host, mesh.device);
    mesh.time.host += timed.host;
    mesh.time.by_kind += timed.device;
    mesh.time.by_kind.launch_seconds += end - busy_until;
    mesh.host += timed.clocks.host;
    mesh.device = end;
  }

  void ListSpans(const TimedAction& timed, Activity what, double host, double device) {
    for (const TimedSpan& span : timed.spans) {
      const double queued = host + span.host_seconds, reduced = device + span.reduce_seconds;
      const double end = std::max(device + span.device.total(), queued);
      what.segment = span.segment;
      if (span.segment) List(what, Activity::kHost, host, queued);
      if (span.segment) List(what, Activity::kCompute, device, end);
      List(what, Activity::kReduce, device, reduced);
      List(what, Activity::kGather, reduced, reduced + span.gather_seconds);
      host = queued;
      device = end;
    }
  }

  static Activity Of(int mesh, const Action& action) {
    return {.mesh = mesh,
            .pass = PassOf(action),
            .stage = action.stage,
            .micro_batch = action.micro_batch};
  }

  void List(Activity what, Activity::Track track, double start, double end) {
    if (activities_ == nullptr || end <= start) return;
    if (2 * int64_t{stages_} * what.micro_batch >= kMostListedPasses) return;
    what.track = track;
    what.start_seconds = start;
    what.end_seconds = end;
    activities_->push_back(what);
  }

  int count() const { return schedule_.micro_batches; }

  const Schedule& schedule_;
  const TimedActions& timed_;
  std::vector<Activity>* const activities_;
  const int stages_;
  std::vector<MeshClock> meshes_;
  std::vector<std::array<std::array<std::vector<double>, 2>, 2>> posted_;
};

}  // namespace

StepTime TimeStep(const Schedule& schedule, const TimedActions& timed) {
  return StepClock(schedule, timed, nullptr).Run();
}

std::vector<Activity> ActivitiesOf(const Schedule& schedule, const TimedActions& timed) {
  std::vector<Activity> activities;
  StepClock(schedule, timed, &activities).Run();
  return activities;
}

}  // namespace meshplan

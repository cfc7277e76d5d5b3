#include "core/planner/cost/step_time.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace meshplan {
namespace {

constexpr double TimeByKind::* kTimeKinds[] = {
    &TimeByKind::compute_seconds,    &TimeByKind::recompute_seconds,
    &TimeByKind::collective_seconds, &TimeByKind::parameter_traffic_seconds,
    &TimeByKind::optimizer_seconds,  &TimeByKind::offload_seconds,
    &TimeByKind::pipeline_seconds,   &TimeByKind::launch_seconds};

void AddTime(TimeByKind& sum, const TimeByKind& time, double times = 1) {
  for (auto kind : kTimeKinds) sum.*kind += times * time.*kind;
}

// A parameter without a group is cast by its segments, whose kernels include that.
std::pair<ParameterUse, ParameterOption> UseIn(const Program& program, int index,
                                               const ParameterGroup& group) {
  const auto& [name, input, placement] = program.parameters[index];
  const DType computed = group.compute_dtype.value_or(input.type.dtype);
  return {{{computed, input.type.shape},
           input.type.dtype,
           group.reduce_dtype.value_or(computed),
           input.requires_grad,
           program.schedule.micro_batches,
           input.is_hidden_matrix},
          {placement, group.storage}};
}

// Times one stage on the device.
class StageTimer {
 public:
  StageTimer(const Program& program, const Replay& replay, int index, const Timing& timing)
      : program_(program), index_(index), stage_(program.stages[index]), timing_(timing) {
    if (stage_.prologue)
      work_.compute_seconds = timing.KernelSeconds(replay.stage_prologues[index]);
    TimeByKind& time = work_;
    const auto run = [&](const Work& part, double& kernels, double& transfers) {
      const double in_kernels = timing.KernelSeconds(part),
                   in_transfers = timing.TransferSeconds(part);
      kernels += in_kernels;
      transfers += in_transfers;
      return in_kernels + in_transfers;
    };
    for (int at = stage_.begin; at < stage_.end; ++at) {
      const SegmentReplay& segment = replay.segments[at];
      segments_.push_back(
          {run(segment.forward, time.compute_seconds, time.collective_seconds),
           run(segment.backward, time.compute_seconds, time.collective_seconds) +
               run(segment.recompute, time.recompute_seconds, time.recompute_seconds)});
      time.recompute_seconds += TimeGroups(segment.regathered).regather;
    }
  }

  const std::vector<PassSeconds>& segments() const { return segments_; }

  // Divides one micro-batch's time between the passes, as the segments' own work is divided.
  PassSeconds Divide(double seconds) const {
    PassSeconds own;
    for (const PassSeconds& each : segments_) {
      own = {own.forward + each.forward, own.backward + each.backward};
    }
    const double forward = own.total() > 0 ? seconds * own.forward / own.total() : seconds;
    return {forward, seconds - forward};
  }

  // One micro-batch. `is_only` adds what a step does just for its first or its last.
  TimeByKind MicroBatch(bool is_only) const {
    TimeByKind time = work_;
    const auto send_beside = [&](double traffic, double busy) {
      time.parameter_traffic_seconds += timing_.ExposedSeconds(traffic, busy);
    };
    const auto part_of = [&](const std::vector<int>& groups) {
      ParameterTime sum = TimeGroups(groups);
      if (is_only) sum.each += sum.once;
      time.parameter_traffic_seconds += sum.each.copies;
      return sum.each;
    };
    send_beside(part_of(stage_.shared_groups).traffic(), 0);

    // A segment's forward runs beside the next one's gather. Its backward runs beside the gather of
    // the one before and the reduction of the one after. Nothing runs beyond either end.
    const size_t count = stage_.end - stage_.begin;
    std::vector<ParameterTime::Part> groups(count + 2);
    for (size_t i = 1; i <= count; ++i) {
      groups[i] = part_of(program_.segments[stage_.begin + i - 1].groups);
    }
    for (size_t i = 0; i <= count + 1; ++i) {
      const ParameterTime::Part before = i > 0 ? groups[i - 1] : ParameterTime::Part();
      const ParameterTime::Part after = i <= count ? groups[i + 1] : ParameterTime::Part();
      const PassSeconds busy = i > 0 && i <= count ? segments_[i - 1] : PassSeconds();
      send_beside(after.forward_traffic, busy.forward);
      send_beside(before.backward_traffic + after.reduce_traffic, busy.backward);
    }
    time.pipeline_seconds = SendSeconds(index_) + SendSeconds(index_ + 1);
    return time;
  }

 private:
  // Each group pays the latency of its messages once.
  ParameterTime TimeGroups(const std::vector<int>& groups) const {
    ParameterTime sum;
    for (int index : groups) {
      const ParameterGroup& group = program_.groups[index];
      for (int member : group.parameters) {
        const auto [use, option] = UseIn(program_, member, group);
        const ParameterTime time =
            TimeParameter(use, option, 1.0 / group.parameters.size(), timing_);
        sum.each += time.each;
        sum.once += time.once;
        sum.regather += time.regather;
      }
    }
    return sum;
  }

  // Of the value that enters a stage, or of its gradient. It is its first segment's first input.
  double SendSeconds(int stage) const {
    if (stage == 0 || stage == program_.stages.size()) return 0;
    const Segment& first = program_.segments[program_.stages[stage].begin];
    return timing_.SendSeconds(program_.graphs[first.graph].inputs.front().type.bytes());
  }

  const Program& program_;
  int index_;
  const Stage& stage_;
  const Timing& timing_;
  TimeByKind work_;  // Of one micro-batch, without its parameters and its sends.
  std::vector<PassSeconds> segments_;
};

// What one mesh of a pipeline does in a step.
struct MeshTime {
  Timing timing;
  TimeByKind each, once;  // For every micro-batch, and for the step.
  std::vector<int> stages;
  std::vector<PassSeconds> segments;  // Of its stages, in order.
  std::vector<TrainedShard> updated;
  std::vector<ParameterUse> ungrouped;
};

// Adds what each mesh spends on its parameters outside their groups.
void AddParameters(const Program& program, Optimizer optimizer, std::vector<MeshTime>& meshes) {
  absl::flat_hash_map<std::string_view, std::set<int>> readers;
  for (int stage = 0; stage < program.stages.size(); ++stage) {
    for (int index = program.stages[stage].begin; index < program.stages[stage].end; ++index) {
      for (const std::string& name : program.segments[index].inputs) {
        readers[name].insert(stage % program.schedule.meshes);
      }
    }
  }
  const std::vector<const ParameterGroup*> groups = program.GroupsByParameter();
  for (int index = 0; index < groups.size(); ++index) {
    const auto [use, option] =
        UseIn(program, index, groups[index] ? *groups[index] : ParameterGroup());
    const TrainedShard shard = ShardOf(use, option, program.mesh);
    const std::set<int>& homes = readers[program.parameters[index].name];
    for (int home : homes) {
      MeshTime& mesh = meshes[home];
      const Timing& timing = mesh.timing;
      mesh.once.optimizer_seconds += UpdateSeconds(use, option, optimizer, timing);
      if (!groups[index]) {
        mesh.each.compute_seconds += TimeParameter(use, option, 0, timing).each.copies;
        mesh.ungrouped.push_back(use);
      }
      if (!use.is_trained) continue;
      mesh.updated.push_back(shard);
      if (homes.size() > 1) mesh.once.pipeline_seconds += timing.SendSeconds(shard.bytes());
    }
  }
}

// Follows the host of one mesh through a step, segment by segment.
class HostTimer {
 public:
  HostTimer(const Program& program, const Replay& replay, const MeshTime& mesh)
      : program_(program), replay_(replay), mesh_(mesh), timing_(mesh.timing) {}

  const HostWork& work() const { return work_; }

  // `busy` has all that the device does in the step. Call it once.
  Clocks Step(const TimeByKind& busy, Optimizer optimizer) {
    const int count = program_.schedule.micro_batches;
    const double prologue = timing_.Seconds(replay_.prologue.forward);
    const double each = (busy.total() - prologue - busy.optimizer_seconds) / count;
    Clocks step = Run(HostWorkOf(replay_.prologue.forward), prologue, 1);
    step = step.Then(MicroBatches({true, count == 1}, 1, each));
    if (count > 2) step = step.Then(MicroBatches({false, false}, count - 2, each));
    if (count > 1) step = step.Then(MicroBatches({false, true}, 1, each));
    return step.Then(Run(HostWorkOfUpdate(mesh_.updated, optimizer, DevicesOf(program_.mesh) > 1),
                         busy.optimizer_seconds, 1));
  }

 private:
  // One of so many equal runs.
  Clocks Run(const HostWork& work, double busy, int times) {
    work_ += work * times;
    return Clocks::Of(work.SecondsOn(timing_.device()), busy);
  }

  ParameterHostWork OfGroups(const std::vector<int>& groups, MicroBatchPlace place) const {
    ParameterHostWork sum;
    for (int index : groups) {
      const ParameterGroup& group = program_.groups[index];
      std::vector<ParameterUse> members;
      members.reserve(group.parameters.size());
      for (int member : group.parameters) members.push_back(UseIn(program_, member, group).first);
      const ParameterHostWork own =
          HostWorkOfParameters(members, group.storage, place, program_.mesh);
      sum.forward += own.forward;
      sum.backward += own.backward;
      sum.regather += own.regather;
    }
    return sum;
  }

  // What the device does in `busy` seconds beside the segments' own work is spread evenly over
  // them.
  Clocks MicroBatches(MicroBatchPlace place, int times, double busy) {
    HostWork beside = HostWorkOfOffload(replay_.offloaded_storages);
    for (const ParameterUse& use : mesh_.ungrouped) {
      beside += HostWorkOfParameters({use}, {}, place, program_.mesh).backward;
    }
    for (const PassSeconds& own : mesh_.segments) busy -= own.forward + own.backward;
    const double share = 0.5 / mesh_.segments.size();

    Clocks forward, backward;
    auto seconds = mesh_.segments.begin();
    const auto add = [&](const HostWork& ahead, const HostWork& back, PassSeconds own) {
      forward = forward.Then(Run(ahead, own.forward, times));
      backward = Run(back, own.backward, times).Then(backward);
    };
    for (int index : mesh_.stages) {
      const Stage& stage = program_.stages[index];
      ParameterHostWork shared = OfGroups(stage.shared_groups, place);
      if (stage.prologue) shared.forward += HostWorkOf(replay_.stage_prologues[index]);
      const HostWork passing = HostWorkOfPipelineStage() * (program_.stages.size() > 1 ? 0.5 : 0);
      add(shared.forward + passing, shared.backward + passing, {});
      for (int at = stage.begin; at < stage.end; ++at, ++seconds) {
        const SegmentReplay& segment = replay_.segments[at];
        const ParameterHostWork groups = OfGroups(program_.segments[at].groups, place);
        add(HostWorkOf(segment.forward) + groups.forward + beside * share,
            HostWorkOfRecompute(segment.recompute, program_.segments[at].keep.size()) +
                OfGroups(segment.regathered, place).regather + HostWorkOf(segment.backward) +
                groups.backward + beside * share,
            {seconds->forward + share * busy, seconds->backward + share * busy});
      }
    }
    return forward.Then(backward).Repeated(times);
  }

  const Program& program_;
  const Replay& replay_;
  const MeshTime& mesh_;
  const Timing& timing_;
  HostWork work_;
};

// Stretches the passes of a mesh's stages, so that they also hold what belongs to none of them.
void ShareOut(const MeshTime& mesh, std::vector<PassSeconds>& stages) {
  double seconds = 0;
  for (int stage : mesh.stages) seconds += stages[stage].total();
  const double factor = seconds > 0 ? mesh.each.total() / seconds : 1;
  for (int stage : mesh.stages) {
    stages[stage] = {stages[stage].forward * factor, stages[stage].backward * factor};
  }
}

}  // namespace

StepTime TimeStep(const Program& program, const Replay& replay, Optimizer optimizer,
                  const Timing& timing) {
  const int micro_batches = program.schedule.micro_batches;
  std::vector<MeshTime> meshes;
  meshes.reserve(program.schedule.meshes);
  for (int mesh = 0; mesh < program.schedule.meshes; ++mesh)
    meshes.push_back({timing.OfMesh(mesh)});
  std::vector<PassSeconds> stages;
  for (int stage = 0; stage < program.stages.size(); ++stage) {
    MeshTime& mesh = meshes[stage % meshes.size()];
    const StageTimer timer(program, replay, stage, mesh.timing);
    const TimeByKind only = timer.MicroBatch(true),
                     steady = micro_batches == 1 ? only : timer.MicroBatch(false);
    AddTime(mesh.each, steady);
    mesh.once.parameter_traffic_seconds +=
        only.parameter_traffic_seconds - steady.parameter_traffic_seconds;
    mesh.stages.push_back(stage);
    stages.push_back(timer.Divide(steady.total()));
    mesh.segments.insert(mesh.segments.end(), timer.segments().begin(), timer.segments().end());
  }
  AddParameters(program, optimizer, meshes);

  TimeByKind common{
      .compute_seconds = timing.KernelSeconds(replay.prologue.forward),
      .collective_seconds = timing.TransferSeconds(replay.prologue.forward),
      .offload_seconds =
          micro_batches * timing.OffloadSeconds(replay.offloaded_storages, replay.offloaded_bytes)};
  std::vector<HostWork> hosts;
  for (MeshTime& mesh : meshes) {
    TimeByKind busy = common;
    AddTime(busy, mesh.once);
    AddTime(busy, mesh.each, micro_batches);
    HostTimer timer(program, replay, mesh);
    const Clocks clocks = timer.Step(busy, optimizer);
    if (clocks.host > 0) mesh.each.launch_seconds = std::max(clocks.waiting(), 0.0) / micro_batches;
    hosts.push_back(timer.work());
    ShareOut(mesh, stages);
  }

  const auto busiest =
      std::ranges::max_element(meshes, {}, [](const MeshTime& mesh) { return mesh.each.total(); });
  const auto longest_once =
      std::ranges::max_element(meshes, {}, [](const MeshTime& mesh) { return mesh.once.total(); });
  TimeByKind step = longest_once->once;
  AddTime(step, common);
  AddTime(step, busiest->each, micro_batches);
  if (meshes.size() > 1) {  // The busiest mesh's waits for the others.
    step.pipeline_seconds += std::max(
        ScheduleSeconds(program.schedule, stages) - micro_batches * busiest->each.total(), 0.0);
  }
  return {step, hosts[busiest - meshes.begin()], std::move(stages)};
}

}  // namespace meshplan

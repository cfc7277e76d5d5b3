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

// How often the mean device runs the work of all segments.
double RunsPerMesh(const Program& program) {
  return 1.0 * program.schedule.micro_batches / program.schedule.meshes;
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
           program.schedule.micro_batches},
          {placement, group.storage}};
}

// How long one segment's kernels and collectives take. Backward includes what runs again.
struct PassSeconds {
  double forward = 0, backward = 0;
};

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
  TimeByKind each, once;  // For every micro-batch, and for the step.
  std::vector<int> stages;
  std::vector<PassSeconds> segments;  // Of its stages, in order.
  std::vector<UpdatedShard> updated;
  std::vector<ParameterUse> ungrouped;
};

// Adds what each mesh spends on its parameters outside their groups.
void AddParameters(const Program& program, Optimizer optimizer, const Timing& timing,
                   std::vector<MeshTime>& meshes) {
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
    const double bytes = StoredBytes(use, option, timing.mesh());
    const std::set<int>& homes = readers[program.parameters[index].name];
    for (int home : homes) {
      MeshTime& mesh = meshes[home];
      mesh.once.optimizer_seconds += UpdateSeconds(use, option, optimizer, timing);
      if (!groups[index]) {
        mesh.each.compute_seconds += TimeParameter(use, option, 0, timing).each.copies;
        mesh.ungrouped.push_back(use);
      }
      if (!use.is_trained) continue;
      mesh.updated.push_back({use.stored, bytes / use.stored.bytes(), DevicesOf(program.mesh) > 1});
      if (homes.size() > 1) mesh.once.pipeline_seconds += timing.SendSeconds(bytes);
    }
  }
}

// Follows the host of one mesh through a step, segment by segment.
class HostTimer {
 public:
  HostTimer(const Program& program, const Replay& replay, const MeshTime& mesh,
            const Timing& timing)
      : program_(program), replay_(replay), mesh_(mesh), timing_(timing) {}

  const HostWork& work() const { return work_; }

  // `busy` has all that the device does in the step. Call it once.
  Clocks Step(const TimeByKind& busy, Optimizer optimizer) {
    const int count = program_.schedule.micro_batches;
    const double prologue = timing_.KernelSeconds(replay_.prologue.forward);
    const double each = (busy.total() - prologue - busy.optimizer_seconds) / count;
    Clocks step = Run(HostWorkOf(replay_.prologue.forward), prologue, 1);
    step = step.Then(MicroBatches({true, count == 1}, 1, each));
    if (count > 2) step = step.Then(MicroBatches({false, false}, count - 2, each));
    if (count > 1) step = step.Then(MicroBatches({false, true}, 1, each));
    return step.Then(Run(HostWorkOfUpdate(mesh_.updated, optimizer), busy.optimizer_seconds, 1));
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

}  // namespace

// The busiest mesh runs all its micro-batches back to back. Before and after that, it waits while
// one micro-batch passes through one stage of each other mesh, or if it is alone through all.
StepTime TimeStep(const Program& program, const Replay& replay, Optimizer optimizer,
                  const Timing& timing) {
  const int micro_batches = program.schedule.micro_batches;
  std::vector<MeshTime> meshes(program.schedule.meshes);
  for (int stage = 0; stage < program.stages.size(); ++stage) {
    const StageTimer timer(program, replay, stage, timing);
    const TimeByKind only = timer.MicroBatch(true),
                     steady = micro_batches == 1 ? only : timer.MicroBatch(false);
    MeshTime& mesh = meshes[stage % meshes.size()];
    AddTime(mesh.each, steady);
    mesh.once.parameter_traffic_seconds +=
        only.parameter_traffic_seconds - steady.parameter_traffic_seconds;
    mesh.stages.push_back(stage);
    mesh.segments.insert(mesh.segments.end(), timer.segments().begin(), timer.segments().end());
  }
  AddParameters(program, optimizer, timing, meshes);

  TimeByKind common{
      .compute_seconds = timing.KernelSeconds(replay.prologue.forward),
      .offload_seconds =
          micro_batches * timing.OffloadSeconds(replay.offloaded_storages, replay.offloaded_bytes)};
  std::vector<HostWork> hosts;
  for (MeshTime& mesh : meshes) {
    TimeByKind busy = common;
    AddTime(busy, mesh.once);
    AddTime(busy, mesh.each, micro_batches);
    HostTimer timer(program, replay, mesh, timing);
    const Clocks clocks = timer.Step(busy, optimizer);
    if (clocks.host > 0) mesh.each.launch_seconds = std::max(clocks.waiting(), 0.0) / micro_batches;
    hosts.push_back(timer.work());
  }

  const auto busiest =
      std::ranges::max_element(meshes, {}, [](const MeshTime& mesh) { return mesh.each.total(); });
  const auto longest_once =
      std::ranges::max_element(meshes, {}, [](const MeshTime& mesh) { return mesh.once.total(); });
  TimeByKind step = longest_once->once;
  AddTime(step, common);
  AddTime(step, busiest->each, micro_batches);
  for (const MeshTime& other : meshes) {
    if (&other == &*busiest) continue;
    step.pipeline_seconds +=
        other.each.total() * (micro_batches == 1 ? 1 : 1.0 * meshes.size() / program.stages.size());
  }
  return {step, hosts[busiest - meshes.begin()]};
}

std::vector<StageSummary> StageSummaries(const Program& program, const Replay& replay,
                                         const Timing& timing) {
  std::vector<StageSummary> summaries;
  for (int index = 0; program.stages.size() > 1 && index < program.stages.size(); ++index) {
    const int mesh = index % program.schedule.meshes;
    StageSummary summary{.mesh = mesh, .peak_bytes = replay.mesh_peaks[mesh].total()};
    for (int at = program.stages[index].begin; at < program.stages[index].end; ++at) {
      const SegmentReplay& work = replay.segments[at];
      summary.forward_seconds += timing.Seconds(work.forward);
      summary.backward_seconds += timing.Seconds(work.recompute) + timing.Seconds(work.backward);
    }
    summaries.push_back(std::move(summary));
  }
  return summaries;
}

TimeByOrigin StepOrigins(const Program& program, const Replay& replay, const Timing& timing) {
  TimeByOrigin origins;
  const auto add = [&](const Work& work, double times) {
    for (const Kernel& kernel : work.kernels) {
      const KernelTime time = timing.TimeOf(kernel);
      if (kernel.time_scale.source == TimeScale::kMeasured) {
        origins.measured_seconds += times * time.seconds;
      } else if (kernel.time_scale.source == TimeScale::kScaled) {
        origins.scaled_seconds += times * time.seconds;
      } else if (!time.is_covered) {
        origins.extrapolated_seconds += times * time.seconds;
      }
    }
  };
  add(replay.prologue.forward, 1);
  for (const Work& work : replay.stage_prologues) add(work, RunsPerMesh(program));
  for (const SegmentReplay& segment : replay.segments) {
    for (const Work* work : {&segment.forward, &segment.recompute, &segment.backward})
      add(*work, RunsPerMesh(program));
  }
  return origins;
}

std::vector<Period> Timeline(const Replay& replay, const TimeByKind& step, const Timing& timing) {
  const auto seconds = [&](const Work& work) { return timing.Seconds(work); };
  const SegmentReplay& prologue = replay.prologue;
  std::vector<Period> periods = {
      {Period::kPrologue, 0, "", seconds(prologue.forward), prologue.forward_peak}};
  const auto count = static_cast<int>(replay.segments.size());
  for (int i = 0; i < count; ++i) {
    const SegmentReplay& each = replay.segments[i];
    periods.push_back({Period::kForward, i, "", seconds(each.forward), each.forward_peak});
  }
  for (int i = count - 1; i >= 0; --i) {
    const SegmentReplay& each = replay.segments[i];
    if (each.backward_peak.total() == 0) continue;  // No gradient reaches it.
    periods.push_back({Period::kBackward, i, "", seconds(each.recompute) + seconds(each.backward),
                       each.backward_peak});
  }
  periods.push_back({Period::kUpdate, 0, "", step.optimizer_seconds, replay.update_peak});
  return periods;
}

int64_t RecomputeFlop(const Program& program, const Replay& replay) {
  double flop = 0;  // Sums of 64-bit counts can overflow.
  for (const SegmentReplay& segment : replay.segments) {
    for (const Kernel& kernel : segment.recompute.kernels) {
      if (kernel.is_costly()) flop += kernel.flop;
    }
  }
  return static_cast<int64_t>(std::min(flop * RunsPerMesh(program), 0x1p62));
}

}  // namespace meshplan

#include "core/planner/step_time.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "core/planner/storage.h"

namespace meshplan {
namespace {

constexpr double TimeByKind::* kTimeKinds[] = {
    &TimeByKind::compute_seconds,    &TimeByKind::recompute_seconds,
    &TimeByKind::collective_seconds, &TimeByKind::parameter_traffic_seconds,
    &TimeByKind::optimizer_seconds,  &TimeByKind::offload_seconds,
    &TimeByKind::pipeline_seconds};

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

// Times one stage.
class StageTimer {
 public:
  StageTimer(const Program& program, const Replay& replay, int index, const Timing& timing)
      : program_(program),
        replay_(replay),
        index_(index),
        stage_(program.stages[index]),
        timing_(timing) {}

  // One micro-batch. `is_only` adds what a step does just for its first or its last.
  TimeByKind MicroBatch(bool is_only) const {
    TimeByKind time;
    if (stage_.prologue)
      time.compute_seconds = timing_.KernelSeconds(replay_.stage_prologues[index_]);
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
    std::vector<double> forward(count + 2), backward(count + 2);
    for (size_t i = 1; i <= count; ++i) {
      const SegmentReplay& work = replay_.segments[stage_.begin + i - 1];
      const auto run = [&](const Work& part, double& kernels, double& transfers) {
        const double in_kernels = timing_.KernelSeconds(part),
                     in_transfers = timing_.TransferSeconds(part);
        kernels += in_kernels;
        transfers += in_transfers;
        return in_kernels + in_transfers;
      };
      forward[i] = run(work.forward, time.compute_seconds, time.collective_seconds);
      backward[i] = run(work.backward, time.compute_seconds, time.collective_seconds) +
                    run(work.recompute, time.recompute_seconds, time.recompute_seconds);
      time.recompute_seconds += TimeGroups(work.regathered).regather;
      groups[i] = part_of(program_.segments[stage_.begin + i - 1].groups);
    }
    for (size_t i = 0; i <= count + 1; ++i) {
      const ParameterTime::Part before = i > 0 ? groups[i - 1] : ParameterTime::Part();
      const ParameterTime::Part after = i <= count ? groups[i + 1] : ParameterTime::Part();
      send_beside(after.forward_traffic, forward[i]);
      send_beside(before.backward_traffic + after.reduce_traffic, backward[i]);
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
  const Replay& replay_;
  int index_;
  const Stage& stage_;
  const Timing& timing_;
};

// Adds what each mesh spends on its parameters outside their groups.
void AddParameters(const Program& program, Optimizer optimizer, const Timing& timing,
                   std::vector<TimeByKind>& each, std::vector<TimeByKind>& once) {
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
    const std::set<int>& meshes = readers[program.parameters[index].name];
    for (int mesh : meshes) {
      once[mesh].optimizer_seconds += UpdateSeconds(use, option, optimizer, timing);
      if (!groups[index])
        each[mesh].compute_seconds += TimeParameter(use, option, 0, timing).each.copies;
      if (meshes.size() > 1 && use.is_trained) {
        once[mesh].pipeline_seconds += timing.SendSeconds(StoredBytes(use, option, timing.mesh()));
      }
    }
  }
}

}  // namespace

// The busiest mesh runs all its micro-batches back to back. Before and after that, it waits while
// one micro-batch passes through one stage of each other mesh, or if it is alone through all.
TimeByKind StepTime(const Program& program, const Replay& replay, Optimizer optimizer,
                    const Timing& timing) {
  const int meshes = program.schedule.meshes, micro_batches = program.schedule.micro_batches;
  std::vector<TimeByKind> each(meshes), once(meshes);
  for (int stage = 0; stage < program.stages.size(); ++stage) {
    const StageTimer timer(program, replay, stage, timing);
    const TimeByKind only = timer.MicroBatch(true),
                     steady = micro_batches == 1 ? only : timer.MicroBatch(false);
    AddTime(each[stage % meshes], steady);
    once[stage % meshes].parameter_traffic_seconds +=
        only.parameter_traffic_seconds - steady.parameter_traffic_seconds;
  }
  AddParameters(program, optimizer, timing, each, once);

  const auto by_total = [](const TimeByKind& time) { return time.total(); };
  const auto busiest = std::ranges::max_element(each, {}, by_total);
  TimeByKind step = std::ranges::max(once, {}, by_total);
  step.compute_seconds += timing.KernelSeconds(replay.prologue.forward);
  step.offload_seconds =
      micro_batches * timing.OffloadSeconds(replay.offloaded_storages, replay.offloaded_bytes);
  AddTime(step, *busiest, micro_batches);
  for (const TimeByKind& other : each) {
    if (&other == &*busiest) continue;
    step.pipeline_seconds +=
        other.total() * (micro_batches == 1 ? 1 : 1.0 * meshes / program.stages.size());
  }
  return step;
}

std::vector<StageSummary> StageSummaries(const Program& program, const Replay& replay,
                                         const Timing& timing) {
  std::vector<StageSummary> summaries;
  for (int index = 0; program.stages.size() > 1 && index < program.stages.size(); ++index) {
    const int mesh = index % program.schedule.meshes;
    StageSummary summary{.mesh = mesh, .peak_bytes = replay.mesh_peaks[mesh].total()};
    if (!replay.mesh_reserved_bytes.empty())
      summary.reserved_bytes = replay.mesh_reserved_bytes[mesh];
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
      if (kernel.pace.source == Pace::kMeasured)
        origins.measured_seconds += times * timing.Seconds(kernel);
      if (kernel.pace.source == Pace::kScaled)
        origins.scaled_seconds += times * timing.Seconds(kernel);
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

#include "core/planner/step_time.h"

#include <algorithm>
#include <vector>

#include "core/planner/storage.h"

namespace meshplan {
namespace {

// Adds up the parameters of some groups. Each group pays the latency of its messages once.
ParameterTime TimeGroups(const Program& program, const std::vector<int>& groups,
                         const Timing& timing) {
  ParameterTime sum;
  for (int index : groups) {
    const ParameterGroup& group = program.groups[index];
    for (int member : group.parameters) {
      const Parameter& parameter = program.parameters[member];
      const ParameterTime time =
          TimeParameter(parameter.input, {parameter.placement, group.storage},
                        1.0 / group.parameters.size(), timing);
      sum.forward_traffic += time.forward_traffic;
      sum.backward_traffic += time.backward_traffic;
      sum.reduce_traffic += time.reduce_traffic;
      sum.copies += time.copies;
      sum.regather += time.regather;
    }
  }
  return sum;
}

double OptimizerTime(const Program& program, Optimizer optimizer, const Timing& timing) {
  std::vector<Storage> storages(program.parameters.size());
  for (const ParameterGroup& group : program.groups) {
    for (int member : group.parameters) storages[member] = group.storage;
  }
  double seconds = 0;
  for (size_t i = 0; i < storages.size(); ++i) {
    const Parameter& parameter = program.parameters[i];
    seconds +=
        UpdateSeconds(parameter.input, {parameter.placement, storages[i]}, optimizer, timing);
  }
  return seconds;
}

}  // namespace

TimeByKind StepTime(const Program& program, const Replay& replay, Optimizer optimizer,
                    const Timing& timing) {
  TimeByKind step{
      .compute_seconds = timing.KernelSeconds(replay.prologue.forward),
      .optimizer_seconds = OptimizerTime(program, optimizer, timing),
      .offload_seconds = timing.OffloadSeconds(replay.offloaded_storages, replay.offloaded_bytes)};
  const auto send_beside = [&](double traffic, double busy) {
    const double hidden = OverlapsTraffic(timing.device()) ? std::min(traffic, busy) : 0;
    step.parameter_traffic_seconds += traffic - (1 - kOverlapLoss) * hidden;
  };
  const ParameterTime shared = TimeGroups(program, program.stages.front().shared_groups, timing);
  send_beside(shared.traffic() + shared.copies, 0);

  // A segment's forward runs beside the next one's gather. Its backward runs beside the gather of
  // the one before and the reduction of the one after. Nothing runs beyond either end.
  const size_t count = program.segments.size();
  std::vector<ParameterTime> groups(count + 2);
  std::vector<double> forward(count + 2), backward(count + 2);
  for (size_t i = 1; i <= count; ++i) {
    const SegmentReplay& work = replay.segments[i - 1];
    const auto run = [&](const Work& part, double& kernels, double& transfers) {
      const double in_kernels = timing.KernelSeconds(part),
                   in_transfers = timing.TransferSeconds(part);
      kernels += in_kernels;
      transfers += in_transfers;
      return in_kernels + in_transfers;
    };
    forward[i] = run(work.forward, step.compute_seconds, step.collective_seconds);
    backward[i] = run(work.backward, step.compute_seconds, step.collective_seconds) +
                  run(work.recompute, step.recompute_seconds, step.recompute_seconds);
    step.recompute_seconds += TimeGroups(program, work.regathered, timing).regather;
    groups[i] = TimeGroups(program, program.segments[i - 1].groups, timing);
    step.parameter_traffic_seconds += groups[i].copies;
  }
  for (size_t i = 0; i <= count + 1; ++i) {
    const ParameterTime before = i > 0 ? groups[i - 1] : ParameterTime();
    const ParameterTime after = i <= count ? groups[i + 1] : ParameterTime();
    send_beside(after.forward_traffic, forward[i]);
    send_beside(before.backward_traffic + after.reduce_traffic, backward[i]);
  }
  return step;
}

TimeByOrigin StepOrigins(const Replay& replay, const Timing& timing) {
  TimeByOrigin origins;
  const auto add = [&](const Work& work) {
    for (const Kernel& kernel : work.kernels) {
      if (kernel.pace.source == Pace::kMeasured) origins.measured_seconds += timing.Seconds(kernel);
      if (kernel.pace.source == Pace::kScaled) origins.scaled_seconds += timing.Seconds(kernel);
    }
  };
  add(replay.prologue.forward);
  for (const SegmentReplay& segment : replay.segments) {
    for (const Work* work : {&segment.forward, &segment.recompute, &segment.backward}) add(*work);
  }
  return origins;
}

std::vector<Period> Timeline(const Replay& replay, const TimeByKind& step, const Timing& timing) {
  const auto seconds = [&](const Work& work) {
    return timing.KernelSeconds(work) + timing.TransferSeconds(work);
  };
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

int64_t RecomputeFlop(const Replay& replay) {
  double flop = 0;  // Sums of 64-bit counts can overflow.
  for (const SegmentReplay& segment : replay.segments) {
    for (const Kernel& kernel : segment.recompute.kernels) {
      if (kernel.is_costly()) flop += kernel.flop;
    }
  }
  return static_cast<int64_t>(std::min(flop, 0x1p62));
}

}  // namespace meshplan

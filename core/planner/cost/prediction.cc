#include "core/planner/cost/prediction.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "core/planner/cost/step_time.h"

namespace meshplan {
namespace {

// How often the mean device runs the work of all segments.
double RunsPerMesh(const Program& program) {
  return 1.0 * program.schedule.micro_batches / program.schedule.meshes;
}

// A program without a pipeline has none.
std::vector<StageSummary> StageSummaries(const Program& program, const Replay& replay,
                                         const TimedActions& timed) {
  if (program.stages.size() == 1) return {};
  std::vector<StageSummary> summaries(program.stages.size());
  for (int mesh = 0; const Actions& actions : program.schedule.actions) {
    for (const Action& action : actions) {
      // That one is neither the first nor the last, if any is.
      if (!action.is_pass() || action.micro_batch != program.schedule.micro_batches / 2) continue;
      StageSummary& stage = summaries[action.stage];
      stage.mesh = mesh;
      stage.peak_bytes = replay.mesh_peaks[mesh].total();
      (action.is_backward() ? stage.backward_seconds : stage.forward_seconds) +=
          timed.actions.at(TimedActions::KeyOf(action)).clocks.finish;
    }
    ++mesh;
  }
  return summaries;
}

// The parts of the step's time that rest on measurements, and the part that is outside all of them.
TimeByOrigin StepOrigins(const Program& program, const Replay& replay, const Timing& timing) {
  TimeByOrigin origins;
  const auto add = [&](const Work& work, double times, const Timing& own) {
    for (const Kernel& kernel : work.kernels) {
      const KernelTime time = own.TimeOf(kernel);
      if (kernel.time_scale.source == TimeScale::kMeasured) {
        origins.measured_seconds += times * time.seconds;
      } else if (kernel.time_scale.source == TimeScale::kScaled) {
        origins.scaled_seconds += times * time.seconds;
      } else if (!time.is_covered) {
        origins.extrapolated_seconds += times * time.seconds;
      }
    }
  };
  add(replay.prologue.forward, 1, timing);
  for (int index = 0; index < program.stages.size(); ++index) {
    const Stage& stage = program.stages[index];
    const Timing own = timing.OfMesh(program.MeshOf(index));
    if (stage.prologue) add(replay.stage_prologues[index], RunsPerMesh(program), own);
    for (int at = stage.begin; at < stage.end; ++at) {
      const SegmentReplay& segment = replay.segments[at];
      for (const Work* work :
           {&segment.forward, &segment.recompute, &segment.backward, &segment.weights})
        add(*work, RunsPerMesh(program), own);
    }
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
    const double all = seconds(each.recompute) + seconds(each.backward) + seconds(each.weights);
    periods.push_back({Period::kBackward, i, "", all, each.backward_peak});
  }
  periods.push_back({Period::kUpdate, 0, "", step.optimizer_seconds, replay.update_peak});
  return periods;
}

// Of the matmuls and attentions that run again.
int64_t RecomputeFlop(const Program& program, const Replay& replay) {
  double flop = 0;  // Sums of 64-bit counts can overflow.
  for (const SegmentReplay& segment : replay.segments) {
    for (const Kernel& kernel : segment.recompute.kernels) {
      if (kernel.is_costly()) flop += 1.0 * kernel.flop * kernel.runs;
    }
  }
  return static_cast<int64_t>(std::min(flop * RunsPerMesh(program), 0x1p62));
}

// cuDNN chooses its algorithms, and so its workspace, on the device. The usual ones copy a
// convolution's tensors into another layout. PyTorch takes a leaner one if an allocation fails.
int64_t CudnnBytes(const Replay& replay) {
  int64_t most = 0;
  for (const SegmentReplay& segment : replay.segments) {
    for (const Kernel& kernel : segment.forward.kernels) {
      if (kernel.is_convolution()) most = std::max(most, kernel.bytes);
    }
  }
  return most;
}

// The step's seconds by class of work, in proportion to how much the step grows with each class.
ByWork StepByWork(const Program& program, const Replay& replay, Optimizer optimizer,
                  const Timing& timing) {
  constexpr double kNudge = 1.01;
  const auto seconds_with = [&](const ByWork& scales) {
    const TimedActions timed = TimeActions(program, replay, optimizer, timing.Slowed(scales));
    return TimeStep(program.schedule, timed).by_kind.total();
  };
  const double seconds = seconds_with(ByWork::All(1));
  ByWork parts{};
  double sum = 0;
  for (size_t work = 0; work < parts.size(); ++work) {
    ByWork scales = ByWork::All(1);
    scales[work] = kNudge;
    sum += parts[work] = std::max(seconds_with(scales) - seconds, 0.0);
  }
  for (double& part : parts) part = sum > 0 ? seconds * part / sum : 0;
  return parts;
}

}  // namespace

Prediction Predict(const Program& program, Replay replay, Optimizer optimizer,
                   const Timing& timing) {
  const TimedActions timed = TimeActions(program, replay, optimizer, timing);
  const auto [step, host] = TimeStep(program.schedule, timed);
  return {.peak = replay.peak,
          .step = step,
          .step_by_origin = StepOrigins(program, replay, timing),
          .host_seconds = host.SecondsOn(timing.device()),
          .launches = timing.device().type == DeviceType::kCpu
                          ? 0
                          : static_cast<int64_t>(std::min(host.launches, 0x1p62)),
          .timeline = Timeline(replay, step, timing),
          .host_bytes = replay.host_bytes,
          .recompute_flop = RecomputeFlop(program, replay),
          .cudnn_bytes = CudnnBytes(replay),
          .stages = StageSummaries(program, replay, timed),
          .unmeasured = std::move(replay.unmeasured)};
}

void DetailStep(const Replay& replay, Optimizer optimizer, const Timing& timing, Plan& plan) {
  const Program& program = plan.program;
  plan.activities = ActivitiesOf(program.schedule, TimeActions(program, replay, optimizer, timing));
  plan.step_by_work = StepByWork(program, replay, optimizer, timing);
  if (replay.reservations.empty()) return;
  for (const auto& [reserved_bytes, main_pool_bytes] : replay.reservations) {
    plan.reserved_bytes = std::max(plan.reserved_bytes, reserved_bytes);
    plan.main_pool_bytes.push_back(main_pool_bytes);
  }
  for (StageSummary& stage : plan.stages)
    stage.reserved_bytes = replay.reservations[stage.mesh].reserved_bytes;
}

}  // namespace meshplan

#include "core/memory/live_bytes.h"

#include <algorithm>

#include "core/memory/memory.h"
#include "core/memory/optimizer.h"
#include "core/memory/parameters.h"

namespace meshplan {
namespace {

void KeepLarger(MemoryByKind& peak, const MemoryByKind& found) {
  if (found.total() > peak.total()) peak = found;
}

// The account of the first device of one mesh.
class LiveBytes {
 public:
  LiveBytes(const Program& program, const StepTimeline& timeline, int mesh,
            const StoredParameters& stored, DeviceType device, Recording& recording)
      : program_(program),
        timeline_(timeline),
        mesh_(mesh),
        recording_(recording),
        replay_(recording.replay),
        parameters_(program, timeline, mesh, stored, device, memory_) {}

  MemoryByKind Run(Optimizer kind) && {
    OptimizerMemory optimizer = parameters_.MakeOptimizer(kind);
    host_bytes_ = parameters_.HostBytes(kind);
    optimizer.MakeState();
    if (program_.starts_with_gradients) parameters_.MakeGradients();
    if (!program_.idle_bytes.empty()) held_ += {.optimizer_bytes = program_.idle_bytes[mesh_]};
    Reach(memory_.TakePeak() + timeline_.prologue_peak, &replay_.prologue.forward_peak);
    held_ += timeline_.after_prologue;

    for (const Action& action : Shortened(program_.schedule.actions[mesh_])) Act(action);

    // Only a single pass frees the prologue's values itself.
    if (program_.schedule.micro_batches * program_.stages.size() > 1) {
      held_.activation_bytes -= timeline_.after_prologue.activation_bytes;
    }
    for (int stage = 0; stage < timeline_.stages.size(); ++stage) {
      if (program_.MeshOf(stage) == mesh_) continue;
      held_.activation_bytes += timeline_.stages[stage].output_bytes;
    }
    memory_.TakePeak();
    optimizer.Step();
    Reach(memory_.TakePeak(), &replay_.update_peak);
    return peak_;
  }

 private:
  void Act(const Action& action) {
    if (action.is_pass()) return RunPass(action);
    if (action.is_receive()) {
      held_.activation_bytes += timeline_.stages[action.stage].of(action).received_bytes;
    } else if (action.kind == Action::kExchange) {
      sending_bytes_ = std::exchange(queued_bytes_, 0);
    } else if (action.kind == Action::kWait) {
      held_.activation_bytes -= sending_bytes_;
    } else {
      memory_.TakePeak();
      parameters_.GatherOrReduce(action);
      SegmentReplay& first = replay_.segments[program_.stages[action.stage].begin];
      Reach(memory_.TakePeak(), action.gathers ? &first.forward_peak : &replay_.update_peak);
    }
  }

  // Each of a micro-batch's passes takes over what the one before has left.
  void RunPass(const Action& action) {
    const StageTimeline& stage = timeline_.stages[action.stage];
    const PassTimeline& pass = stage.of(action);
    if (pass.spans.empty()) return;
    MemoryByKind start;
    if (action.kind == Action::kForward) {
      replay_.host_bytes = std::max(replay_.host_bytes, host_bytes_ += stage.host_bytes);
    } else if (action.kind == Action::kBackward) {
      host_bytes_ -= stage.host_bytes;
      start = stage.forward.spans.back().end;
    } else {
      start = stage.backward.spans.back().end;
    }
    held_ -= start;
    held_.activation_bytes -= pass.received_bytes;
    Play(pass, start, action);
    // Later micro-batches add to what the first has left in the end, such as the loss.
    if (&pass != &stage.last_pass() || action.is_first()) held_ += pass.spans.back().end;
    if (!action.is_backward() && action.is_first()) held_.activation_bytes += stage.output_bytes;
    held_.activation_bytes += pass.sent_bytes;
    queued_bytes_ += pass.sent_bytes;
  }

  void Play(const PassTimeline& pass, MemoryByKind start, const Action& action) {
    std::optional<NodeId> last_node;
    for (const PassSpan& span : pass.spans) {
      const MemoryByKind before = memory_.live();
      memory_.TakePeak();
      const bool allocates = Handle(span, action);
      MemoryByKind peak = memory_.TakePeak() + span.end;
      if (allocates) KeepLarger(peak, before + span.peak);
      const int64_t peak_bytes = Reach(peak, PeakOf(span, action.is_backward()));

      if (span.node) {
        Recording::Node& node = recording_.nodes[*span.node];
        int64_t& start_bytes = action.is_backward() ? node.backward_start : node.forward_start;
        int64_t& most_bytes = action.is_backward() ? node.backward_peak : node.forward_peak;
        if (span.node != last_node) {
          start_bytes = std::max(start_bytes, (held_ + before + start).total());
        }
        most_bytes = std::max(most_bytes, peak_bytes);
      }
      last_node = span.node;
      start = span.end;
    }
  }

  // Does what the span's event means for this micro-batch. Returns false if the span only stored a
  // gradient, and this one is added or cast in place of that.
  bool Handle(const PassSpan& span, const Action& action) {
    const PassEvent& event = span.event;
    if (event.kind == PassEvent::kGradient) {
      const bool stores = parameters_.StoresGradient(action.stage, event.index);
      parameters_.TakeGradient(action.stage, event.index,
                               [&] { return memory_.Allocate(event.bytes); });
      return stores;
    }
    if (parameters_.Handle(event, action) && action.is_first() && span.segment >= 0) {
      replay_.segments[*span.segment].regathered.push_back(event.index);
    }
    return true;
  }

  MemoryByKind* PeakOf(const PassSpan& span, bool is_backward) {
    if (!span.segment) return nullptr;
    SegmentReplay& segment =
        span.segment == PassSpan::kPrologue ? replay_.prologue : replay_.segments[*span.segment];
    return is_backward ? &segment.backward_peak : &segment.forward_peak;
  }

  // Notes that `live` bytes are live besides those that are held, and returns the total.
  int64_t Reach(MemoryByKind live, MemoryByKind* peak) {
    live += held_;
    KeepLarger(peak_, live);
    if (peak != nullptr) KeepLarger(*peak, live);
    return live.total();
  }

  const Program& program_;
  const StepTimeline& timeline_;
  const int mesh_;
  Recording& recording_;
  Replay& replay_;

  Memory memory_;  // Of the parameters and the optimizer.
  ParameterMemory parameters_;
  MemoryByKind held_;  // All else, but for the micro-batch that is running.
  MemoryByKind peak_;
  int64_t host_bytes_ = 0;
  int64_t queued_bytes_ = 0, sending_bytes_ = 0;  // For the next exchange, and in the last.
};

}  // namespace

void CountLiveBytes(const Program& program, const StepTimeline& timeline, Optimizer optimizer,
                    DeviceType device, Recording& recording) {
  Replay& replay = recording.replay;
  const std::vector<StoredParameters> parameters = ParametersByMesh(program);
  for (int mesh = 0; mesh < parameters.size(); ++mesh) {
    replay.mesh_peaks.push_back(
        LiveBytes(program, timeline, mesh, parameters[mesh], device, recording).Run(optimizer));
    KeepLarger(replay.peak, replay.mesh_peaks.back());
  }
}

}  // namespace meshplan

#include "core/analysis/replay/account.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "core/analysis/memory.h"
#include "core/analysis/replay/fsdp.h"
#include "core/analysis/replay/optimizer.h"
#include "core/analysis/replay/schedule.h"

namespace meshplan {
namespace {

// For each parameter that a mesh stores, the number of its shards, if FSDP2 has it.
using StoredParameters = std::map<int, std::optional<int64_t>>;

// By mesh. The first has those that nothing reads.
std::vector<StoredParameters> ParametersByMesh(const Program& program) {
  absl::flat_hash_map<std::string_view, int> indices;
  for (int i = 0; i < program.parameters.size(); ++i) indices[program.parameters[i].name] = i;
  std::vector<StoredParameters> meshes(program.schedule.meshes);
  for (size_t index = 0; index < program.stages.size(); ++index) {
    const Stage& stage = program.stages[index];
    StoredParameters& stored = meshes[index % meshes.size()];
    for (int group : UnitsOf(program, stage)) {
      const int64_t shards = GroupSize(program.mesh, program.groups[group].storage.shard_axes);
      for (int member : program.groups[group].parameters) stored[member] = shards;
    }
    for (int segment = stage.begin; segment < stage.end; ++segment) {
      for (const std::string& name : program.segments[segment].inputs) {
        if (indices.contains(name)) stored.try_emplace(indices.at(name));
      }
    }
  }
  for (int i = 0; i < program.parameters.size(); ++i) {
    const auto has = [i](const StoredParameters& stored) { return stored.contains(i); };
    if (std::ranges::none_of(meshes, has)) meshes.front().try_emplace(i);
  }
  return meshes;
}

void KeepLarger(MemoryByKind& peak, const MemoryByKind& found) {
  if (found.total() > peak.total()) peak = found;
}

// The account of the first device of one mesh.
class MeshAccount {
 public:
  MeshAccount(const Program& program, const StepTimeline& timeline, int mesh, DeviceType device,
              Recording& recording)
      : program_(program),
        timeline_(timeline),
        mesh_(mesh),
        device_(device),
        recording_(recording),
        replay_(recording.replay) {
    for (int stage = mesh; stage < program.stages.size(); stage += program.schedule.meshes) {
      roots_.try_emplace(stage, program, program.stages[stage], device, memory_);
    }
  }

  MemoryByKind Run(const StoredParameters& parameters, Optimizer optimizer) && {
    const auto [state_bytes, step_bytes] = MemoryOf(optimizer, Store(parameters), device_);
    held_ += {.optimizer_bytes = state_bytes};
    if (!program_.idle_bytes.empty()) held_ += {.optimizer_bytes = program_.idle_bytes[mesh_]};
    Reach(memory_.TakePeak() + timeline_.prologue_peak, &replay_.prologue.forward_peak);
    held_ += timeline_.after_prologue;

    for (const StepAction& action : ActionsOf(program_, mesh_)) Act(action);

    // Only a single pass frees the prologue's values itself.
    if (program_.schedule.micro_batches * program_.stages.size() > 1) {
      held_.activation_bytes -= timeline_.after_prologue.activation_bytes;
    }
    for (int stage = 0; stage < timeline_.stages.size(); ++stage) {
      if (!roots_.contains(stage)) held_.activation_bytes += timeline_.stages[stage].output_bytes;
    }
    Reach(memory_.live() + MemoryByKind{.optimizer_bytes = step_bytes}, &replay_.update_peak);
    return peak_;
  }

 private:
  using Blocks = absl::flat_hash_map<int, Memory::Block>;  // By parameter.

  // Counts the parameters that FSDP2 does not, and returns all that will have a gradient.
  std::vector<TrainedShard> Store(const StoredParameters& parameters) {
    std::set<int> trained;
    for (const auto& [stage, root] : roots_) {
      for (const PassSpan& span : timeline_.stages[stage].backward.spans) {
        if (span.event.kind == PassEvent::kGradient) trained.insert(span.event.index);
      }
    }
    std::vector<TrainedShard> result;
    for (const auto& [index, shards] : parameters) {
      const TensorType type = LocalTypeOf(index);
      const int64_t bytes = ShardElements(type, shards.value_or(1)) * type.dtype.bytes();
      if (!shards) held_ += {.parameter_bytes = bytes};
      if (trained.contains(index)) result.push_back({type.dtype, bytes});
    }
    return result;
  }

  void Act(const StepAction& action) {
    const StageTimeline& stage = timeline_.stages[action.stage];
    const PassTimeline& pass = action.is_backward ? stage.backward : stage.forward;
    held_.activation_bytes += action.only_receives ? pass.received_bytes : -pass.received_bytes;
    if (action.only_receives) return;

    const MemoryByKind& in_flight = stage.forward.spans.back().end;
    if (action.is_backward) {
      held_ -= in_flight;
      Play(pass, in_flight, action);
      // Later micro-batches add to what the first has left, such as the loss.
      if (action.is_first) held_ += pass.spans.back().end;
    } else {
      Play(pass, {}, action);
      held_ += in_flight;
      if (action.is_first) held_.activation_bytes += stage.output_bytes;
    }
  }

  void Play(const PassTimeline& pass, MemoryByKind start, const StepAction& action) {
    std::optional<NodeId> last_node;
    for (const PassSpan& span : pass.spans) {
      const MemoryByKind before = memory_.live();
      memory_.TakePeak();
      const bool allocates = Handle(span, action);
      MemoryByKind peak = memory_.TakePeak() + span.end;
      if (allocates) KeepLarger(peak, before + span.peak);
      const int64_t peak_bytes = Reach(peak, PeakOf(span, action.is_backward));

      if (span.node) {
        Recording::Node& node = recording_.nodes[*span.node];
        int64_t& start_bytes = action.is_backward ? node.backward_start : node.forward_start;
        int64_t& most_bytes = action.is_backward ? node.backward_peak : node.forward_peak;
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
  bool Handle(const PassSpan& span, const StepAction& action) {
    Fsdp& fsdp = roots_.at(action.stage);
    const auto& [kind, index, bytes] = span.event;
    switch (kind) {
      case PassEvent::kNone:
        break;
      case PassEvent::kPreForward:
        fsdp.PreForward(index);
        break;
      case PassEvent::kPostForward:
        fsdp.PostForward(index);
        break;
      case PassEvent::kPreBackward:
        fsdp.PreBackward(index);
        break;
      case PassEvent::kPostBackward:
        fsdp.PostBackward(index, action.is_last);
        break;
      case PassEvent::kRegather:
        if (fsdp.Regather(index) && action.is_first && span.segment >= 0) {
          replay_.segments[*span.segment].regathered.push_back(index);
        }
        break;
      case PassEvent::kRelease:
        fsdp.Release(index);
        break;
      case PassEvent::kCast:
        Cast(program_.groups[index], casts_[action.stage]);
        break;
      case PassEvent::kFinishForward:
        fsdp.FinishForward();
        break;
      case PassEvent::kFinishBackward:
      case PassEvent::kSkipBackward:
        if (kind == PassEvent::kFinishBackward || action.is_last) {
          fsdp.FinishBackward(action.is_last);
        }
        if (action.is_last) casts_.erase(action.stage);
        break;
      case PassEvent::kGradient:
        if (!casts_[action.stage].contains(index)) return StoreGradient(fsdp, index, bytes);
        CastGradient(index, bytes);
        return false;
    }
    return true;
  }

  void Cast(const ParameterGroup& group, Blocks& casts) {
    for (int member : group.parameters) {
      if (casts.contains(member)) return;
      const TensorType type = LocalTypeOf(member);
      casts[member] =
          memory_.Allocate(type.elements() * group.compute_dtype.value_or(type.dtype).bytes(),
                           &MemoryByKind::gathered_bytes);
    }
  }

  void CastGradient(int parameter, int64_t bytes) {
    const Memory::Block computed = memory_.Allocate(bytes);
    Memory::Block cast =
        memory_.Allocate(LocalTypeOf(parameter).bytes(), &MemoryByKind::gradient_bytes);
    gradients_.try_emplace(parameter, std::move(cast));
  }

  TensorType LocalTypeOf(int index) const {
    const Parameter& parameter = program_.parameters[index];
    return LocalType(parameter.input.type, parameter.placement, program_.mesh);
  }

  bool StoreGradient(Fsdp& fsdp, int parameter, int64_t bytes) {
    Memory::Block* gathered = fsdp.Gradient(parameter);
    Memory::Block& gradient = gathered != nullptr ? *gathered : gradients_[parameter];
    if (gradient) return false;
    gradient = memory_.Allocate(bytes, gathered != nullptr ? &MemoryByKind::activation_bytes
                                                           : &MemoryByKind::gradient_bytes);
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
  const DeviceType device_;
  Recording& recording_;
  Replay& replay_;

  Memory memory_;                // What events allocate.
  std::map<int, Fsdp> roots_;    // By stage.
  std::map<int, Blocks> casts_;  // By stage.
  Blocks gradients_;             // Of the parameters that FSDP2 does not have.
  MemoryByKind held_;            // All else, but for the micro-batch that is running.
  MemoryByKind peak_;
};

}  // namespace

void AccountForStep(const Program& program, const StepTimeline& timeline, Optimizer optimizer,
                    DeviceType device, Recording& recording) {
  Replay& replay = recording.replay;
  const std::vector<StoredParameters> parameters = ParametersByMesh(program);
  for (int mesh = 0; mesh < parameters.size(); ++mesh) {
    replay.mesh_peaks.push_back(
        MeshAccount(program, timeline, mesh, device, recording).Run(parameters[mesh], optimizer));
    KeepLarger(replay.peak, replay.mesh_peaks.back());
  }
}

}  // namespace meshplan

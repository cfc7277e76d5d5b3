#include "core/planner/space/layout_tape.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "core/base/tuning.h"
#include "core/planner/space/keep_modes.h"

namespace meshplan {
namespace {

class TapeMaker {
 public:
  TapeMaker(const Model& model, const Layout& layout, const Recording& recording,
            const Timing& timing)
      : model_(model), layout_(layout), recording_(recording), timing_(timing) {}

  Tape Run(const Pins& pins) && {
    const double exposed = layout_.overlaps_offload ? kOverlapLoss : 1;
    tape_ = {.host_bytes =
                 std::max<int64_t>(HostBudget(timing_.cluster()) - recording_.replay.host_bytes, 0),
             .offload_seconds = exposed * timing_.OffloadSeconds(1, 0),
             .seconds_per_byte = exposed * timing_.OffloadSeconds(0, 1)};
    for (int index = 0; index < model_.partition.segments.size(); ++index) {
      const Partition::Segment& segment = model_.partition.segments[index];
      for (NodeId id : segment.nodes) AddStep(recording_.nodes[id], index);
      const absl::Span<Tape::Step> steps = absl::MakeSpan(tape_.steps).last(segment.nodes.size());
      AddParameters(segment, steps);
      AddPins(pins, index, steps);
    }
    SubtractBuffers();
    return std::move(tape_);
  }

 private:
  std::vector<int> BuffersOf(const std::vector<StorageId>& storages) {
    std::vector<int> buffers;
    for (StorageId storage : storages) {
      const auto [found, is_new] = buffers_.try_emplace(storage, tape_.buffers.size());
      if (is_new) {
        tape_.buffers.push_back({recording_.storage_bytes[storage], tape_.size(), tape_.size()});
      }
      buffers.push_back(found->second);
    }
    return buffers;
  }

  void AddStep(const Recording::Node& node, int segment) {
    Tape::Step step{.reads = BuffersOf(node.used),
                    .saves = BuffersOf(node.saved),
                    .results = BuffersOf(node.results),
                    .seconds = timing_.TransferSeconds(node.forward),
                    .is_costly = node.forward.is_costly(),
                    .saves_any = node.saving_kernels.has_value(),
                    .forward_bytes = node.forward_peak,
                    .own_bytes = node.forward_peak - node.forward_start,
                    .arrival_bytes = node.backward_start,
                    .backward_bytes = node.backward_peak,
                    .segment = segment};
    step.saving_seconds = step.seconds;
    step.saves_late = true;
    for (size_t i = 0; i < node.forward.kernels.size(); ++i) {
      const Kernel& kernel = node.forward.kernels[i];
      const bool is_before_save = i < node.saving_kernels.value_or(0);
      const double seconds = timing_.Seconds(kernel);
      step.seconds += seconds;
      if (is_before_save) step.saving_seconds += seconds;
      if (!kernel.is_costly()) continue;
      step.costly_seconds += seconds;
      step.flop += 1.0 * kernel.flop * kernel.runs;
      step.saves_late &= is_before_save;
    }
    for (int index : step.reads) tape_.buffers[index].last = tape_.size();
    for (int index : step.saves) {
      tape_.buffers[index].first_saver = std::min(tape_.buffers[index].first_saver, tape_.size());
    }
    tape_.steps.push_back(std::move(step));
  }

  // A cut splits the segment's groups, so it cannot lie between two uses of a gathered parameter,
  // and there are more messages if it lies between two such parameters.
  void AddParameters(const Partition::Segment& segment, absl::Span<Tape::Step> steps) {
    absl::flat_hash_map<StorageId, std::pair<int, int>> uses;  // The first and last position.
    for (int position = 0; position < steps.size(); ++position) {
      steps[position].cut_seconds = position == 0 ? kTuning.border_seconds : kTuning.cut_seconds;
      for (ValueId operand : model_.graph.nodes[segment.nodes[position]].Operands()) {
        uses.try_emplace(model_.storage(operand), position, 0).first->second.second = position;
      }
    }
    int64_t gather_bytes = 0;
    int earliest = static_cast<int>(steps.size()), latest = 0;
    double latency = 0;
    std::vector<std::pair<int, int>> spans;
    for (ValueId parameter : segment.parameters) {
      const ParameterOption option{layout_.shared.at(parameter), layout_.storage.at(parameter)};
      if (!option.storage.needs_group() || model_.partition.tied[parameter]) continue;
      const auto [first, last] = spans.emplace_back(uses.at(model_.storage(parameter)));
      const ParameterUse use = UseOf(model_, parameter);
      const ParameterTime alone = TimeParameter(use, option, 1, timing_);
      const ParameterTime part = TimeParameter(use, option, 0, timing_);
      latency =
          std::max(latency, alone.each.traffic() - part.each.traffic() +
                                (alone.once.traffic() - part.once.traffic()) / use.micro_batches);
      steps[first].gather_seconds += spans.size() == 1 ? alone.regather : part.regather;
      if (part.regather > 0)
        gather_bytes += LocalType(use.type, option.placement, layout_.mesh).bytes();
      earliest = std::min(earliest, first);
      latest = std::max(latest, last);
    }
    for (int position = earliest + 1; position <= latest; ++position) {
      *steps[position].cut_seconds += latency;
    }
    for (const auto& [first, last] : spans) {
      for (int position = first + 1; position <= last; ++position) {
        steps[position].cut_seconds.reset();
      }
    }
    for (Tape::Step& step : steps) step.gather_bytes = gather_bytes;
  }

  void AddPins(const Pins& pins, int index, absl::Span<Tape::Step> steps) const {
    std::optional<bool> offload = pins.offload[index];
    if (timing_.cluster().offload_bytes() == 0) offload = offload.value_or(false);
    for (Tape::Step& step : steps) step.offload = offload;
    if (!pins.keep[index]) return;
    const KeepChoice keep_choice =
        KeepOptions(model_, model_.partition.segments[index], pins.keep[index]).front();
    for (Tape::Step& step : steps) step.recompute = keep_choice.mode != KeepMode::kAll;
    for (int position : keep_choice.kept) steps[position].is_kept = true;
  }

  // The recording has all live bytes, and a tape's steps have those besides its buffers.
  void SubtractBuffers() {
    std::vector<int64_t> forward(tape_.size() + 1), saved(tape_.size());  // As changes.
    for (const Tape::Buffer& buffer : tape_.buffers) {
      forward[buffer.first + 1] += buffer.bytes;
      if (buffer.first_saver == Tape::kNever) {
        forward[buffer.last + 1] -= buffer.bytes;
      } else {
        saved[buffer.first_saver] += buffer.bytes;
      }
    }
    int64_t in_forward = 0, in_backward = 0, arrival = 0;
    for (int i = 0; i < tape_.size(); ++i) {
      Tape::Step& step = tape_.steps[i];
      in_forward += forward[i];
      in_backward += saved[i];
      step.forward_bytes -= in_forward;
      if (step.arrival_bytes > 0) arrival = step.arrival_bytes - in_backward;
      step.arrival_bytes = arrival;  // Without a backward, that of the next one to run.
      step.backward_bytes = std::max<int64_t>(step.backward_bytes - in_backward, 0);
    }
  }

  const Model& model_;
  const Layout& layout_;
  const Recording& recording_;
  const Timing& timing_;
  Tape tape_;
  absl::flat_hash_map<StorageId, int> buffers_;
};

}  // namespace

int64_t HostBudget(const Cluster& cluster) {
  return cluster.offload_bytes() > 0 ? cluster.offload_bytes()
                                     : std::numeric_limits<int64_t>::max();
}

Tape TapeOf(const Model& model, const Layout& layout, const Pins& pins, const Recording& recording,
            const Timing& timing) {
  return TapeMaker(model, layout, recording, timing).Run(pins);
}

Checkpoints ByNode(Checkpoints checkpoints, const Model& model) {
  const std::vector<NodeId>& nodes = model.partition.searched_nodes;
  for (Region& region : checkpoints.regions) {
    region.begin = nodes[region.begin];
    region.end = nodes[region.end - 1] + 1;
  }
  for (int& step : checkpoints.keep) step = nodes[step];
  return checkpoints;
}

}  // namespace meshplan

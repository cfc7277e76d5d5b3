#include "core/analysis/replay/replay.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <ranges>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "core/analysis/autograd.h"
#include "core/analysis/checked.h"
#include "core/analysis/fake_device.h"
#include "core/analysis/interpreter.h"
#include "core/analysis/replay/checkpoint.h"
#include "core/analysis/replay/collective.h"
#include "core/analysis/replay/fsdp.h"
#include "core/analysis/replay/optimizer.h"
#include "core/analysis/simulator.h"
#include "core/analysis/torch_types.h"
#include "core/graph/status.h"

namespace meshplan {
namespace {

using Tensors = std::vector<at::Tensor>;

// One step of a program. Its methods also throw what LibTorch throws.
class Replayer {
 public:
  Replayer(const Program& program, DeviceType device, const Calibration* calibration)
      : program_(program), device_(device), simulator_(device_, calibration) {
    replay_.segments.resize(program.segments.size());
    hooks_.call = std::bind_front(&Simulator::Call, &simulator_);
    hooks_.run_collective = [this](const Collective& collective, const at::Tensor& input) {
      return RunCollective(collective, input, device_);
    };
    const auto note_reads = [&](const Segment& segment) {
      for (const std::string& name : segment.inputs) last_reader_[name] = &segment;
    };
    note_reads(program.prologue);
    std::ranges::for_each(program.segments, note_reads);
  }

  absl::StatusOr<Replay> Run(Optimizer optimizer) && {
    for (const Graph& graph : program_.graphs) {
      ASSIGN_OR_RETURN(Interpreter interpreter, Interpreter::Create(graph, device_.device()));
      interpreters_.push_back(std::move(interpreter));
    }
    MakeInputs();
    MakeParameters();
    ASSIGN_OR_RETURN(const at::Tensor loss, Forward());
    RETURN_IF_ERROR(Backward(loss));
    Step(optimizer);
    replay_.unmeasured = simulator_.TakeUnmeasured();
    return std::move(replay_);
  }

 private:
  void MakeInputs() {
    for (const auto& [name, input] : program_.inputs) {
      batch_.push_back(device_.Empty(input.type, &MemoryByKind::input_bytes));
      values_[name] = batch_.back().set_requires_grad(input.requires_grad);
    }
  }

  void MakeParameters() {
    shards_.resize(program_.parameters.size());
    has_gradient_.resize(program_.parameters.size());
    for (const auto& [members, storage] : program_.groups) {
      for (int member : members) shards_[member] = GroupSize(program_.mesh, storage.shard_axes);
    }
    for (size_t i = 0; i < program_.parameters.size(); ++i) {
      const auto& [name, input, placement] = program_.parameters[i];
      const TensorType type = LocalType(input.type, placement, program_.mesh);
      const bool is_grouped = shards_[i].has_value();
      const at::Tensor parameter = is_grouped ? device_.Uncounted({type.dtype, type.shape})
                                              : device_.Empty(type, &MemoryByKind::parameter_bytes);
      parameters_.push_back(parameter);
      parameter_names_.insert(name);
      values_[name] = parameter.set_requires_grad(input.requires_grad);
      if (!input.requires_grad) continue;
      AfterAccumulating(parameter, [this, i, is_grouped](const at::Tensor& gradient) {
        has_gradient_[i] = true;
        if (!is_grouped) FakeDevice::Relabel(gradient, &MemoryByKind::gradient_bytes);
      });
    }
    fsdp_.emplace(program_, parameters_, device_);
  }

  absl::StatusOr<at::Tensor> Forward() {
    SegmentWork prologue;
    RETURN_IF_ERROR(RunSegment(program_.prologue, prologue));
    replay_.prologue = std::move(prologue.forward);

    for (int group : program_.shared_groups) fsdp_->PreForward(group, {});
    for (size_t i = 0; i < program_.segments.size(); ++i) {
      first_functions_.push_back(NextSequenceNumber());
      RETURN_IF_ERROR(RunSegment(program_.segments[i], replay_.segments[i]));
    }
    ASSIGN_OR_RETURN(Tensors loss, LookUp({program_.loss}));
    for (int group : std::views::reverse(program_.shared_groups)) fsdp_->PostForward(group, loss);
    values_.clear();
    fsdp_->FinishForward();
    return loss[0];
  }

  absl::Status RunSegment(const Segment& segment, SegmentWork& work) {
    const Interpreter& interpreter = interpreters_.at(segment.graph);
    if (segment.inputs.size() != interpreter.graph().inputs.size() ||
        segment.outputs.size() != interpreter.graph().outputs.size()) {
      return Invalid("a segment's inputs and outputs are not those of graph ", segment.graph);
    }
    ASSIGN_OR_RETURN(Tensors inputs, LookUp(segment.inputs));
    std::vector<at::Tensor*> activations;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!parameter_names_.contains(segment.inputs[i])) activations.push_back(&inputs[i]);
    }

    for (int group : segment.groups) fsdp_->PreForward(group, activations);
    device_.set_work(&work.forward);
    ASSIGN_OR_RETURN(Tensors outputs,
                     segment.checkpoint
                         ? RunCheckpointed(interpreter, inputs, hooks_, *segment.checkpoint,
                                           device_, work.recompute)
                         : interpreter.Run(inputs, hooks_));
    device_.set_work(nullptr);
    for (int group : std::views::reverse(segment.groups)) fsdp_->PostForward(group, outputs);

    for (size_t i = 0; i < outputs.size(); ++i) {
      const std::string& name = segment.outputs[i];
      if (last_reader_.contains(name) || name == program_.loss) values_[name] = outputs[i];
    }
    for (const std::string& name : segment.inputs) {
      if (last_reader_[name] == &segment && name != program_.loss) values_.erase(name);
    }
    return absl::OkStatus();
  }

  absl::Status Backward(const at::Tensor& loss) {
    if (!loss.requires_grad()) return absl::OkStatus();
    const auto before = [&](std::optional<uint64_t> function) {
      simulator_.BeforeFunction(function);
      if (!function) return;  // Storing a gradient is work of the segment that computed it.
      const auto later = std::ranges::upper_bound(first_functions_, *function);
      const auto index = later - first_functions_.begin() - 1;
      device_.set_work(index < 0 ? nullptr : &replay_.segments[index].backward);
    };
    RETURN_IF_ERROR(RunBackward({loss}, {loss.new_empty(loss.sizes())}, before));
    fsdp_->FinishBackward();
    return absl::OkStatus();
  }

  void Step(Optimizer optimizer) {
    std::vector<TrainedShard> trained;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (!has_gradient_[i]) continue;
      trained.push_back({program_.parameters[i].input.type.dtype,
                         ShardBytes(parameters_[i], shards_[i].value_or(1))});
    }
    const auto [state_bytes, step_bytes] = MemoryOf(optimizer, trained, device_.type());
    device_.memory().Allocate(step_bytes, &MemoryByKind::optimizer_bytes);
    // Only now is it known which parameters have state, but it was live all along.
    replay_.peak = device_.memory().peak();
    CheckedSum(replay_.peak.total(), state_bytes);
    replay_.peak.optimizer_bytes += state_bytes;
  }

  absl::StatusOr<Tensors> LookUp(absl::Span<const std::string> names) const {
    Tensors tensors;
    for (const std::string& name : names) {
      const auto found = values_.find(name);
      if (found == values_.end()) return Invalid("the program has no value ", Quoted(name));
      tensors.push_back(found->second);
    }
    return tensors;
  }

  const Program& program_;
  FakeDevice device_;
  Simulator simulator_;
  Replay replay_;
  Interpreter::Hooks hooks_;
  std::vector<Interpreter> interpreters_;  // By graph.
  absl::flat_hash_map<std::string_view, const Segment*> last_reader_;
  absl::flat_hash_set<std::string_view> parameter_names_;
  std::vector<uint64_t> first_functions_;  // By segment: the sequence number when it began.

  Tensors batch_;  // The caller holds it, and the model its buffers, for the whole step.
  // By parameter.
  Tensors parameters_;
  std::vector<std::optional<int64_t>> shards_;  // Set for one in a group.
  std::vector<bool> has_gradient_;

  std::optional<Fsdp> fsdp_;
  absl::flat_hash_map<std::string_view, at::Tensor> values_;
};

}  // namespace

absl::StatusOr<Replay> ReplayOnFakeDevice(const Program& program, Optimizer optimizer,
                                          DeviceType device, const Calibration* calibration) {
  absl::StatusOr<Replay> replay;
  RETURN_IF_ERROR(Catch([&] { replay = Replayer(program, device, calibration).Run(optimizer); }));
  return replay;
}

}  // namespace meshplan

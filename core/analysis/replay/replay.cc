#include "core/analysis/replay/replay.h"

#include <optional>
#include <utility>
#include <vector>

#include "core/analysis/autograd.h"
#include "core/analysis/fake_device.h"
#include "core/analysis/replay/forward.h"
#include "core/analysis/replay/fsdp.h"
#include "core/analysis/replay/optimizer.h"
#include "core/analysis/replay/recorder.h"
#include "core/analysis/simulator.h"
#include "core/analysis/torch_types.h"
#include "core/graph/status.h"

namespace meshplan {
namespace {

// One step of a program. Its methods also throw what LibTorch throws.
class Replayer {
 public:
  Replayer(const Program& program, DeviceType device, const Calibration* calibration, bool by_node)
      : program_(program),
        device_(device),
        simulator_(device_, calibration),
        recorder_(device_, program.segments.size(), by_node) {}

  absl::StatusOr<Recording> Run(Optimizer optimizer) && {
    NamedTensors batch;  // The caller holds it, and the model its buffers, for the whole step.
    for (const auto& [name, input] : program_.inputs) {
      batch[name] = device_.Empty(input.type, &MemoryByKind::input_bytes)
                        .set_requires_grad(input.requires_grad);
    }
    NamedTensors parameters = MakeParameters();
    Fsdp fsdp(program_, parameters_, device_);
    ForwardPass forward(program_, std::move(parameters), device_, simulator_, fsdp, recorder_);
    const at::Tensor loss = forward.Run(batch);
    if (loss.requires_grad()) {
      const auto before = [&](std::optional<uint64_t> function) {
        simulator_.BeforeFunction(function);
        recorder_.BeforeFunction(function);
      };
      RETURN_IF_ERROR(RunBackward({loss}, {loss.new_empty(loss.sizes())}, before));
      fsdp.FinishBackward();
    }

    recorder_.StartUpdate();
    const auto [state_bytes, step_bytes] = MemoryOf(optimizer, Trained(), device_.type());
    device_.memory().Allocate(step_bytes, &MemoryByKind::optimizer_bytes);
    recorder_.replay().unmeasured = simulator_.TakeUnmeasured();
    return std::move(recorder_).Finish(state_bytes);
  }

 private:
  NamedTensors MakeParameters() {
    shards_.resize(program_.parameters.size());
    has_gradient_.resize(program_.parameters.size());
    for (const auto& [members, storage, compute_dtype, reduce_dtype] : program_.groups) {
      for (int member : members) shards_[member] = GroupSize(program_.mesh, storage.shard_axes);
    }
    NamedTensors named;
    for (size_t i = 0; i < program_.parameters.size(); ++i) {
      const auto& [name, input, placement] = program_.parameters[i];
      const TensorType type = LocalType(input.type, placement, program_.mesh);
      const bool is_grouped = shards_[i].has_value();
      const at::Tensor parameter = is_grouped ? device_.Uncounted({type.dtype, type.shape})
                                              : device_.Empty(type, &MemoryByKind::parameter_bytes);
      parameters_.push_back(parameter);
      named[name] = parameter.set_requires_grad(input.requires_grad);
      if (!input.requires_grad) continue;
      AfterAccumulating(parameter, [this, i, is_grouped](const at::Tensor& gradient) {
        has_gradient_[i] = true;
        if (!is_grouped) FakeDevice::Relabel(gradient, &MemoryByKind::gradient_bytes);
      });
    }
    return named;
  }

  std::vector<TrainedShard> Trained() const {
    std::vector<TrainedShard> trained;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      if (!has_gradient_[i]) continue;
      trained.push_back({program_.parameters[i].input.type.dtype,
                         ShardBytes(parameters_[i], shards_[i].value_or(1))});
    }
    return trained;
  }

  const Program& program_;
  FakeDevice device_;
  Simulator simulator_;
  Recorder recorder_;

  // By parameter.
  std::vector<at::Tensor> parameters_;
  std::vector<std::optional<int64_t>> shards_;  // Set for one in a group.
  std::vector<bool> has_gradient_;
};

absl::StatusOr<Recording> Run(const Program& program, Optimizer optimizer, DeviceType device,
                              const Calibration* calibration, bool by_node) {
  absl::StatusOr<Recording> recording;
  RETURN_IF_ERROR(
      Catch([&] { recording = Replayer(program, device, calibration, by_node).Run(optimizer); }));
  return recording;
}

}  // namespace

absl::StatusOr<Replay> ReplayOnFakeDevice(const Program& program, Optimizer optimizer,
                                          DeviceType device, const Calibration* calibration) {
  ASSIGN_OR_RETURN(Recording recording, Run(program, optimizer, device, calibration, false));
  return std::move(recording.replay);
}

absl::StatusOr<Recording> RecordOnFakeDevice(const Program& program, Optimizer optimizer,
                                             DeviceType device, const Calibration* calibration) {
  return Run(program, optimizer, device, calibration, true);
}

}  // namespace meshplan

#include "core/torch/replay/replay.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <optional>
#include <ranges>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "core/base/checked.h"
#include "core/base/speculative_pool.h"
#include "core/base/status.h"
#include "core/memory/caching_allocator.h"
#include "core/memory/job_events.h"
#include "core/memory/live_bytes.h"
#include "core/torch/fake/fake_device.h"
#include "core/torch/fake/simulator.h"
#include "core/torch/ops/autograd.h"
#include "core/torch/ops/torch_types.h"
#include "core/torch/replay/forward.h"
#include "core/torch/replay/recorder.h"
#include "core/torch/replay/repeats.h"

namespace meshplan {
namespace {

// The stage that computes a value. The last stands in for the prologue.
int StageOf(const Program& program, const std::string& value) {
  const auto makes = [&](const Segment& segment) {
    return std::ranges::count(segment.outputs, value) > 0;
  };
  const auto is_maker = [&](const Stage& stage) {
    const auto segments = program.segments.begin();
    return std::any_of(segments + stage.begin, segments + stage.end, makes) ||
           (stage.prologue && makes(*stage.prologue));
  };
  const auto stages = program.stages.begin();
  return static_cast<int>(std::find_if(stages, program.stages.end() - 1, is_maker) - stages);
}

// The value that a stage passes to the next, or the loss.
const std::string& ResultOf(const Program& program, int stage) {
  if (stage + 1 == program.stages.size()) return program.loss;
  const std::optional<Program::Received> received = program.ReceivedBy(stage + 1);
  TORCH_CHECK(received, "stage ", stage + 1, " reads nothing of the one before");
  return received->name;
}

const c10::StorageImpl* StorageOf(const at::Tensor& x) {
  return x.storage().unsafeGetStorageImpl();
}

// What a replay keeps besides the totals of each span.
enum class Detail { kNone, kNodes, kBlocks };

// Runs the prologue, and one micro-batch through each stage. Its methods also throw what LibTorch
// throws.
class Replayer {
 public:
  Replayer(const Program& program, const ReplayDevice& device, Detail detail, bool skips_repeats)
      : program_(program),
        gpu_memory_(device.memory),
        detail_(detail),
        skips_repeats_(skips_repeats),
        repeats_(program),
        device_(device.type),
        simulator_(device_, device.calibration),
        recorder_(device_, recording_, detail == Detail::kNodes),
        deferred_(program, device_, recorder_),
        forward_(program, MakeParameters(), device_, simulator_, recorder_, deferred_) {
    if (detail == Detail::kBlocks) device_.memory().ListEvents();
  }

  absl::StatusOr<Recording> Record(Optimizer optimizer, int threads) && {
    ASSIGN_OR_RETURN(const StepTimeline timeline, RunOnce());
    CountLiveBytes(program_, timeline, optimizer, device_.type(), recording_);
    if (detail_ != Detail::kBlocks) return std::move(recording_);
    RETURN_IF_ERROR(Reserve(timeline, optimizer, threads));
    return std::move(recording_);
  }

 private:
  // A deep pipeline has tens of millions of events, so its meshes share the threads.
  absl::Status Reserve(const StepTimeline& timeline, Optimizer optimizer, int threads) {
    const auto stored = ParametersByMesh(program_);
    std::vector<Reservation>& reservations = recording_.replay.reservations;
    reservations.resize(stored.size());
    SpeculativePool pool(std::min<int>(threads, stored.size()));
    std::deque<SpeculativePool::Task<absl::Status>> tasks;
    for (int mesh = 0; mesh < stored.size(); ++mesh) {
      tasks.emplace_back(pool, [&, mesh](const std::stop_token&) {
        return Catch([&] {
          CachingAllocator allocator(gpu_memory_.total_bytes);
          PlayJob(program_, timeline, mesh, stored[mesh], optimizer, device_.type(), allocator);
          reservations[mesh] = allocator.reservation();
        });
      });
    }
    for (auto& task : tasks) RETURN_IF_ERROR(task.Get());
    return absl::OkStatus();
  }

  absl::StatusOr<StepTimeline> RunOnce() {
    const auto stages = static_cast<int>(program_.stages.size());
    const int micro_batches = program_.schedule.micro_batches, meshes = program_.schedule.meshes;
    Replay& replay = recording_.replay;
    replay.segments.resize(program_.segments.size());
    replay.stage_prologues.resize(stages);

    StepTimeline timeline;
    Memory& memory = device_.memory();
    // Backward has a thread of its own.
    const Memory::Block workspaces =
        memory.Allocate(2 * gpu_memory_.blas_workspace_bytes, &MemoryByKind::workspace_bytes);
    NamedTensors batch;  // The caller holds it, and the model its buffers, for the whole step.
    Tensors given;       // The caller's rows, where a rank makes its own from them.
    for (const auto& [name, input, placement] : program_.inputs) {
      const TensorType own = LocalType(input.type, placement, program_.mesh);
      batch[name] =
          device_.Empty(own, &MemoryByKind::input_bytes).set_requires_grad(input.requires_grad);
      if (own.shape != input.type.shape && (input.pad || program_.schedule.micro_batches > 1)) {
        given.push_back(device_.Empty(own, &MemoryByKind::input_bytes));
      }
    }
    timeline.lasting_blocks = memory.TakeEvents();
    NamedTensors values = batch;
    forward_.RunPrologue(values);
    timeline.prologue_peak = memory.TakePeak();
    timeline.after_prologue = memory.live();
    timeline.prologue_blocks = memory.TakeEvents();

    // A single pass frees each value after its last reader.
    const bool is_single_pass = micro_batches * stages == 1;
    HoldForTheStep(batch);
    if (!is_single_pass) HoldForTheStep(values);
    if (stages > 1) FindRepeats(values);

    timeline.stages.resize(stages);
    sent_.resize(stages);
    std::vector<std::pair<int64_t, int64_t>> offloaded(meshes);
    for (int stage = 0; stage < stages; ++stage) {
      if (repeats_.TwinOf(stage) != stage) continue;
      ASSIGN_OR_RETURN(timeline.stages[stage],
                       RunMicroBatch(stage, is_single_pass ? std::exchange(values, {}) : values));
      timeline.stages[stage].host_bytes = std::exchange(replay.host_bytes, 0);
      offloaded[program_.MeshOf(stage)].first += std::exchange(replay.offloaded_bytes, 0);
      offloaded[program_.MeshOf(stage)].second += std::exchange(replay.offloaded_storages, 0);
    }
    std::tie(replay.offloaded_bytes, replay.offloaded_storages) = std::ranges::max(offloaded);
    replay.unmeasured = simulator_.TakeUnmeasured();
    if (!repeats_.Fill(timeline.stages, recording_)) return absl::AbortedError("unequal repeats");
    return timeline;
  }

  // As the segments see them. The account counts them, and their gradients.
  NamedTensors MakeParameters() {
    const std::vector<const ParameterGroup*> groups = program_.GroupsByParameter();
    NamedTensors named;
    for (int i = 0; i < program_.parameters.size(); ++i) {
      const auto& [name, input, placement, on_host, gathers_fp8] = program_.parameters[i];
      TensorType type = LocalType(input.type, placement, program_.mesh);
      if (groups[i] != nullptr) {
        type.dtype = groups[i]->compute_dtype.value_or(type.dtype);
      }
      if (groups[i] != nullptr || on_host) type.strides.clear();
      const at::Tensor& parameter = named[name] =
          device_.Uncounted(type).set_requires_grad(input.requires_grad);
      if (!input.requires_grad) continue;
      AfterAccumulating(parameter, [this, i](at::Tensor& gradient) {
        // A part of its storage may be another gradient, or an activation's.
        const c10::Storage& storage = gradient.storage();
        const size_t bytes = storage.use_count() == 1 ? storage.nbytes() : gradient.nbytes();
        gradient.reset();
        recorder_.EndSpan({PassEvent::kGradient, i, static_cast<int64_t>(bytes)});
      });
    }
    return named;
  }

  void HoldForTheStep(const NamedTensors& values) {
    for (const at::Tensor& x : std::views::values(values)) lasting_.insert(StorageOf(x));
  }

  // When a storage is freed that several values share depends on all their readers.
  void FindRepeats(const NamedTensors& values) {
    if (!skips_repeats_) return;
    absl::flat_hash_map<const c10::StorageImpl*, int> holders;
    for (const at::Tensor& x : std::views::values(values)) ++holders[StorageOf(x)];
    Repeats::GivenValues given;
    for (const auto& [name, x] : values) {
      const bool lasts = lasting_.contains(StorageOf(x));
      if (x.requires_grad() || (!lasts && holders.at(StorageOf(x)) > 1)) continue;
      given[name] = {TypeOf(x), lasts ? 0 : static_cast<int64_t>(x.storage().nbytes())};
    }
    for (const auto& [name, rows] : program_.schedule.splits) given.erase(name);
    repeats_.Find(given);
  }

  absl::StatusOr<StageTimeline> RunMicroBatch(int stage, NamedTensors values) {
    StageTimeline timeline;
    const bool is_last = stage + 1 == program_.stages.size();
    recorder_.StartMicroBatch(program_.segments.empty() ? PassSpan::kPrologue
                                                        : program_.stages[stage].begin);
    at::Tensor received;  // It is held until backward has ended.
    if (stage > 0) {
      const Input& before = sent_[repeats_.TwinOf(stage - 1)];
      received = values[ResultOf(program_, stage - 1)] = Receive(before.type, timeline.forward);
      received.set_requires_grad(before.requires_grad);
    }
    at::Tensor result = RunForward(stage, std::move(values), timeline);
    Input& sent = sent_[stage] = {.type = TypeOf(result), .requires_grad = result.requires_grad()};
    sent.type.strides.clear();
    if (!is_last) {  // Only its history stays.
      at::Tensor data = result.detach().contiguous();
      result = WithoutData(result, sent.type);
      Send(data, timeline.forward);
    }
    timeline.forward.spans = recorder_.TakeSpans();

    if (result.requires_grad()) {
      const at::Tensor gradient =
          is_last ? result.new_empty(result.sizes()) : Receive(sent.type, timeline.backward);
      const auto before = [&](std::optional<uint64_t> function) {
        simulator_.BeforeFunction(function);
        recorder_.BeforeFunction(function);
      };
      RETURN_IF_ERROR(RunBackward({result}, {gradient}, before));
      simulator_.BeforeFunction(std::nullopt);
      recorder_.EndSpan({PassEvent::kFinishBackward});
    } else {
      recorder_.EndSpan({PassEvent::kSkipBackward});
    }
    device_.set_work(nullptr);
    const at::Tensor loss = is_last ? result.new_empty(result.sizes()) : at::Tensor();
    result.reset();
    at::Tensor sent_back = received.defined() ? received.grad() : at::Tensor();
    received.reset();
    Send(sent_back, timeline.backward);
    timeline.backward.spans = recorder_.TakeSpans();
    if (deferred_.empty()) return timeline;
    deferred_.Compute();
    timeline.weights.spans = recorder_.TakeSpans();
    return timeline;
  }

  at::Tensor RunForward(int stage, NamedTensors values, StageTimeline& timeline) {
    std::vector<std::string> names = {ResultOf(program_, stage)};
    std::vector<int> copies;  // How many micro-batches' values make up each output.
    for (const ProgramOutput& output : program_.outputs) {
      if (StageOf(program_, output.value) != stage) continue;
      names.push_back(output.value);
      copies.push_back(output.rows ? program_.schedule.micro_batches : 1);
    }
    forward_.StartStage(stage, values, names);
    if (program_.stages.size() == 1) FindRepeats(values);
    const Tensors results =
        forward_.RunStage(stage, repeats_.RunsOf(stage), std::move(values), names);
    for (size_t i = 0; i < copies.size(); ++i) {
      const auto bytes = static_cast<int64_t>(results[i + 1].nbytes());
      timeline.output_bytes = CheckedSum(timeline.output_bytes, CheckedProduct(bytes, copies[i]));
    }
    // The first micro-batch allocates them while it still has its own.
    const Memory::Block outputs =
        device_.memory().Allocate(program_.schedule.micro_batches == 1 ? timeline.output_bytes : 0);
    return results.front();
  }

  at::Tensor Receive(const TensorType& type, PassTimeline& pass) {
    pass.received_bytes = type.bytes();
    return device_.Empty(type, &MemoryByKind::activation_bytes);
  }

  // Drops it. That frees nothing if backward has saved it too.
  void Send(at::Tensor& tensor, PassTimeline& pass) {
    const int64_t before = device_.memory().live_bytes();
    tensor.reset();
    pass.sent_bytes = before - device_.memory().live_bytes();
  }

  at::Tensor WithoutData(const at::Tensor& tensor, const TensorType& type) {
    at::Tensor empty = device_.Uncounted(type);
    if (!tensor.requires_grad()) return empty;
    return RecordFunction({tensor}, {empty}, std::identity())[0];
  }

  const Program& program_;
  const GpuMemory gpu_memory_;
  const Detail detail_;
  const bool skips_repeats_;
  Repeats repeats_;
  absl::flat_hash_set<const c10::StorageImpl*> lasting_;  // Of what the whole step holds.
  Recording recording_;
  FakeDevice device_;
  Simulator simulator_;
  Recorder recorder_;
  DeferredGradients deferred_;
  ForwardPass forward_;
  std::vector<Input> sent_;  // By each stage that has run.
};

absl::StatusOr<Recording> Run(const Program& program, Optimizer optimizer,
                              const ReplayDevice& device, Detail detail, bool skips_repeats,
                              int threads = 1) {
  absl::StatusOr<Recording> recording;
  RETURN_IF_ERROR(Catch([&] {
    recording = Replayer(program, device, detail, skips_repeats).Record(optimizer, threads);
  }));
  if (!absl::IsAborted(recording.status())) return recording;
  return Run(program, optimizer, device, detail, /*skips_repeats=*/false, threads);
}

}  // namespace

absl::StatusOr<Replay> ReplayOnFakeDevice(const Program& program, Optimizer optimizer,
                                          const ReplayDevice& device, bool skips_repeats) {
  ASSIGN_OR_RETURN(Recording recording,
                   Run(program, optimizer, device, Detail::kNone, skips_repeats));
  return std::move(recording.replay);
}

absl::StatusOr<Recording> RecordOnFakeDevice(const Program& program, Optimizer optimizer,
                                             const ReplayDevice& device, bool skips_repeats) {
  return Run(program, optimizer, device, Detail::kNodes, skips_repeats);
}

absl::StatusOr<Replay> ReserveOnFakeDevice(const Program& program, Optimizer optimizer,
                                           const ReplayDevice& device, int threads,
                                           bool skips_repeats) {
  ASSIGN_OR_RETURN(Recording recording,
                   Run(program, optimizer, device, Detail::kBlocks, skips_repeats, threads));
  return std::move(recording.replay);
}

}  // namespace meshplan

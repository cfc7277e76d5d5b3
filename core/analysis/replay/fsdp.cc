#include "core/analysis/replay/fsdp.h"

#include <algorithm>
#include <utility>

#include "core/analysis/autograd.h"
#include "core/analysis/checked.h"

namespace meshplan {
namespace {

int64_t TotalShardBytes(absl::Span<const at::Tensor> tensors, int64_t shards) {
  int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors) bytes = CheckedSum(bytes, ShardBytes(tensor, shards));
  return bytes;
}

}  // namespace

int64_t ShardBytes(const at::Tensor& parameter, int64_t shards) {
  const auto bytes = static_cast<int64_t>(parameter.nbytes());
  if (shards == 1 || bytes == 0) return bytes;
  const int64_t rows = parameter.size(0);
  return bytes / rows * ((rows + shards - 1) / shards);
}

Fsdp::Fsdp(const Program& program, absl::Span<const at::Tensor> parameters, FakeDevice& device)
    : program_(program), device_(device) {
  for (const auto& [members, storage, compute_dtype, reduce_dtype] : program.groups) {
    Unit& unit = units_.emplace_back();
    for (int member : members) unit.parameters.push_back(parameters[member]);
    unit.shards = GroupSize(program.mesh, storage.shard_axes);
    unit.hold = storage.holds() || unit.shards == 1;  // A replicated unit has no other mode.
    unit.stored = device.memory().Allocate(TotalShardBytes(unit.parameters, unit.shards),
                                           &MemoryByKind::parameter_bytes);
  }
}

void Fsdp::PreForward(int group, absl::Span<at::Tensor* const> inputs) {
  Unit& unit = units_[group];
  if (!unit.gathered) last_received_ = FinishGather(unit);

  std::vector<at::Tensor> watched;
  for (const at::Tensor* input : inputs) {
    if (input->requires_grad()) watched.push_back(*input);
  }
  if (watched.empty()) return;
  watched = RecordFunction(watched, watched, [this, &unit](std::vector<at::Tensor> gradients) {
    PostBackward(unit);
    return gradients;
  });
  auto replacement = watched.begin();
  for (at::Tensor* input : inputs) {
    if (input->requires_grad()) *input = *replacement++;
  }
}

void Fsdp::PostForward(int group, std::vector<at::Tensor>& outputs) {
  Unit& unit = units_[group];
  for (at::Tensor& output : outputs) {
    const auto is_viewed = [&](const at::Tensor& base) { return output.is_alias_of(base); };
    if (std::ranges::any_of(unit.parameters, is_viewed)) output = output.clone();
    if (output.requires_grad()) BeforeBackwardOf(output, [this, &unit] { PreBackward(unit); });
  }
  if (!unit.hold) unit.gathered = {};
  unit.previous = std::exchange(last_forward_, &unit);
}

bool Fsdp::Regather(int group) {
  if (units_[group].gathered) return false;
  FinishGather(units_[group]);
  return true;
}

void Fsdp::FinishBackward() {
  const auto finish = [&](absl::Span<const int> groups) {
    for (int group : groups) {
      if (!units_[group].is_reduced) PostBackward(units_[group]);
      units_[group].received = {};  // Fetched ahead for a backward that never came.
    }
  };
  finish(program_.stages.front().shared_groups);
  for (const Segment& segment : program_.segments) finish(segment.groups);
  last_sent_ = {};
}

void Fsdp::StartGather(Unit& unit) {
  if (unit.gathered || unit.received || unit.shards == 1) return;
  unit.received = Buffer(CheckedProduct(unit.stored.bytes(), unit.shards));
}

// Returns the all-gather's output, which the caller frees.
Memory::Block Fsdp::FinishGather(Unit& unit) {
  StartGather(unit);
  if (!unit.gathered) unit.gathered = Buffer(CheckedProduct(unit.stored.bytes(), unit.shards));
  return std::move(unit.received);
}

void Fsdp::PreBackward(Unit& unit) {
  if (std::exchange(unit.began_backward, true)) return;
  FinishGather(unit);
  if (unit.previous != nullptr) StartGather(*unit.previous);
}

void Fsdp::PostBackward(Unit& unit) {
  unit.is_reduced = true;
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : unit.parameters) {
    if (parameter.grad().defined()) gradients.push_back(std::move(parameter.mutable_grad()));
  }
  unit.gathered = {};
  last_sent_ = {};
  if (gradients.empty()) return;

  const int64_t shard_bytes = TotalShardBytes(gradients, unit.shards);
  last_sent_ = Buffer(CheckedProduct(shard_bytes, unit.shards));
  if (device_.type() == DeviceType::kCpu) {  // Its copy pads the uneven gradients first.
    std::vector<at::Tensor> uneven = gradients;
    std::erase_if(uneven, [&](const at::Tensor& x) { return x.size(0) % unit.shards == 0; });
    Buffer(TotalShardBytes(uneven, unit.shards) * unit.shards);
  }
  // A loop variable of `foreach_reduce` holds the last gradient to the end.
  const at::Tensor last = unit.shards > 1 ? gradients.back() : at::Tensor();
  gradients.clear();
  unit.gradients = device_.memory().Allocate(shard_bytes, &MemoryByKind::gradient_bytes);
  if (unit.shards == 1) Buffer(shard_bytes);  // It divides by the factor, though that is 1.
}

Memory::Block Fsdp::Buffer(int64_t bytes) {
  return device_.memory().Allocate(bytes, &MemoryByKind::gathered_bytes);
}

}  // namespace meshplan

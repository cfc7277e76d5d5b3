#include "core/memory/parameters.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "core/base/checked.h"

namespace meshplan {

std::vector<StoredParameters> ParametersByMesh(const Program& program) {
  absl::flat_hash_map<std::string_view, int> indices;
  for (int i = 0; i < program.parameters.size(); ++i) indices[program.parameters[i].name] = i;
  std::vector<StoredParameters> meshes(program.schedule.meshes);
  for (int index = 0; index < program.stages.size(); ++index) {
    const Stage& stage = program.stages[index];
    StoredParameters& stored = meshes[program.MeshOf(index)];
    for (int group : UnitsOf(program, stage)) {
      const ParameterGroup& own = program.groups[group];
      for (int member : own.parameters) stored[member] = &own.storage;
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

ParameterMemory::ParameterMemory(const Program& program, const StepTimeline& timeline, int mesh,
                                 const StoredParameters& stored, DeviceType device, Memory& memory)
    : program_(program), device_(device), memory_(memory) {
  for (int stage : program.StagesOf(mesh)) {
    roots_.try_emplace(stage, program, program.stages[stage], device, memory);
    const StageTimeline& own = timeline.stages[stage];
    for (const PassTimeline* pass : {&own.backward, &own.weights}) {
      for (const PassSpan& span : pass->spans) {
        if (span.event.kind == PassEvent::kGradient) with_gradient_.insert(span.event.index);
      }
    }
  }
  for (const auto& [index, storage] : stored) {
    const TensorType type = LocalTypeOf(index);
    const Input& input = program.parameters[index].input;
    const int64_t elements = storage ? storage->ShardElements(type, program.mesh) : type.elements();
    const TrainedShard shard{type.dtype, elements, input.type.shape, input.is_hidden_matrix};
    if (program.parameters[index].on_host) {
      on_host_[index] = shard;
      continue;
    }
    if (!storage) stored_[index] = memory.Allocate(shard.bytes(), &MemoryByKind::parameter_bytes);
    if (with_gradient_.contains(index)) trained_.push_back(shard);
  }
}

// Beside a parameter on the host, PyTorch takes the device's one at a time too, as it does there.
OptimizerMemory ParameterMemory::MakeOptimizer(Optimizer optimizer) const {
  const auto is_on_host = [&](int index) { return on_host_.contains(index); };
  const bool loops = std::ranges::any_of(with_gradient_, is_on_host);
  return {optimizer, trained_, loops ? DeviceType::kCpu : device_, memory_};
}

int64_t ParameterMemory::HostBytes(Optimizer optimizer) const {
  int64_t bytes = 0;
  for (const auto& [index, shard] : on_host_) {
    bytes =
        CheckedSum(bytes, meshplan::HostBytes(shard, with_gradient_.contains(index), optimizer));
  }
  return on_host_.empty() ? 0 : CheckedSum(bytes, ArrivalBytes());
}

// A gradient that is added to another arrives in a pinned buffer of its own, unless FSDP2 sends it.
// PyTorch keeps those by size.
int64_t ParameterMemory::ArrivalBytes() const {
  const std::vector<const ParameterGroup*> groups = program_.GroupsByParameter();
  std::map<std::string_view, std::pair<int64_t, int>> trained;  // Its buffer, and its readers.
  std::map<int64_t, int64_t> most;  // The bytes in buffers of each size.
  for (const auto& [index, shard] : on_host_) {
    if (!with_gradient_.contains(index)) continue;
    const int64_t size = PinnedBytes(shard.bytes());
    if (groups[index] == nullptr) {
      trained[program_.parameters[index].name] = {size, 0};
    } else if (!groups[index]->storage.has_axes() && program_.starts_with_gradients) {
      most[size] = size;
    }
  }
  const bool accumulates = program_.schedule.micro_batches > 1 || program_.starts_with_gradients;
  for (const Segment& segment : program_.segments) {
    std::map<int64_t, int64_t> own;
    for (const std::string& name : segment.inputs) {
      if (!trained.contains(name)) continue;
      auto& [size, readers] = trained[name];
      most[size] = std::max(most[size], own[size] += size * (accumulates + (readers++ > 0)));
    }
  }
  int64_t bytes = 0;
  for (const auto& [size, held] : most) bytes = CheckedSum(bytes, held);
  return bytes;
}

bool ParameterMemory::Handle(const PassEvent& event, const Action& action) {
  Fsdp& fsdp = roots_.at(action.stage);
  switch (event.kind) {
    case PassEvent::kNone:
    case PassEvent::kGradient:
      break;
    case PassEvent::kPreForward:
      fsdp.PreForward(event.index);
      break;
    case PassEvent::kPostForward:
      fsdp.PostForward(event.index);
      break;
    case PassEvent::kPreBackward:
      fsdp.PreBackward(event.index);
      break;
    case PassEvent::kPostBackward:
      fsdp.PostBackward(event.index, action);
      break;
    case PassEvent::kRegather:
      return fsdp.Regather(event.index);
    case PassEvent::kRelease:
      fsdp.Release(event.index);
      break;
    case PassEvent::kCast:
      Cast(program_.groups[event.index], casts_[action.stage]);
      break;
    case PassEvent::kSetAside:
      fsdp.SetAside(event.index);
      break;
    case PassEvent::kFinishForward:
      fsdp.FinishForward();
      break;
    case PassEvent::kFinishBackward:
    case PassEvent::kSkipBackward:
      if (event.kind == PassEvent::kFinishBackward || action.reduces) fsdp.FinishBackward(action);
      if (action.reduces) EndCasts(action.stage);
      break;
  }
  return false;
}

void ParameterMemory::GatherOrReduce(const Action& action) {
  if (action.reduces) {
    Handle({PassEvent::kFinishBackward}, action);
    return;
  }
  for (int index : program_.GroupsOf(program_.stages[action.stage])) {
    const ParameterGroup& group = program_.groups[index];
    if (!group.storage.has_axes()) {
      Cast(group, casts_[action.stage]);
    } else if (group.storage.gather == Gather::kPerStep) {
      roots_.at(action.stage).GatherAhead(index);
    }
  }
}

bool ParameterMemory::StoresGradient(int stage, int parameter) {
  return !IsFetched(stage, parameter) && !casts_[stage].contains(parameter) &&
         !GradientOf(stage, parameter);
}

void ParameterMemory::TakeGradient(int stage, int parameter,
                                   absl::FunctionRef<Memory::Block()> computed) {
  if (IsFetched(stage, parameter)) return;
  Memory::Block& gradient = GradientOf(stage, parameter);
  if (casts_[stage].contains(parameter)) {
    const Memory::Block narrow = computed();
    Memory::Block cast =
        memory_.Allocate(LocalTypeOf(parameter).bytes(), &MemoryByKind::gradient_bytes);
    if (!gradient) gradient = std::move(cast);
  } else if (!gradient) {
    gradient = computed();
    // That of a gathered parameter counts as an activation until it is reduced.
    if (stored_.contains(parameter)) gradient.Relabel(&MemoryByKind::gradient_bytes);
  }
}

void ParameterMemory::MakeGradients() {
  for (int index : with_gradient_) {
    if (!stored_.contains(index)) continue;
    gradients_[index] = memory_.Allocate(LocalTypeOf(index).bytes(), &MemoryByKind::gradient_bytes);
  }
  for (auto& [stage, root] : roots_) root.MakeGradients(with_gradient_);
}

void ParameterMemory::DropGradients() {
  gradients_.clear();
  for (auto& [stage, root] : roots_) root.DropGradients();
}

void ParameterMemory::Cast(const ParameterGroup& group, Blocks& casts) {
  for (int member : group.parameters) {
    if (casts.contains(member)) return;
    const TensorType type = LocalTypeOf(member);
    const DType dtype = group.compute_dtype.value_or(type.dtype);
    Memory::Block fetched;
    if (group.storage.on_host && dtype != type.dtype)
      fetched = memory_.Allocate(type.bytes(), &MemoryByKind::gathered_bytes);
    casts[member] =
        memory_.Allocate(type.elements() * dtype.bytes(), &MemoryByKind::gathered_bytes);
  }
}

// The gradients of the host's parameters leave with their copies.
void ParameterMemory::EndCasts(int stage) {
  for (const auto& [index, shard] : on_host_) {
    if (casts_[stage].contains(index)) gradients_.erase(index);
  }
  casts_.erase(stage);
}

// It is on the host and in no group, so its segments' graphs copy its gradient there.
bool ParameterMemory::IsFetched(int stage, int parameter) {
  return on_host_.contains(parameter) && !casts_[stage].contains(parameter) &&
         roots_.at(stage).Gradient(parameter) == nullptr;
}

Memory::Block& ParameterMemory::GradientOf(int stage, int parameter) {
  Memory::Block* gathered = roots_.at(stage).Gradient(parameter);
  return gathered != nullptr ? *gathered : gradients_[parameter];
}

TensorType ParameterMemory::LocalTypeOf(int parameter) const {
  const Parameter& own = program_.parameters[parameter];
  return LocalType(own.input.type, own.placement, program_.mesh);
}

}  // namespace meshplan

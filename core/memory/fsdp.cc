#include "core/memory/fsdp.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/base/checked.h"

namespace meshplan {

std::vector<int> UnitsOf(const Program& program, const Stage& stage) {
  std::vector<int> groups = program.GroupsOf(stage);
  std::erase_if(groups, [&](int group) { return !program.groups[group].storage.has_axes(); });
  return groups;
}

Fsdp::Fsdp(const Program& program, const Stage& stage, DeviceType device, Memory& memory)
    : device_(device), memory_(memory), groups_(UnitsOf(program, stage)) {
  for (int index : groups_) {
    const ParameterGroup& group = program.groups[index];
    Unit& unit = units_[index];
    unit.storage = group.storage;
    unit.shards = GroupSize(program.mesh, group.storage.shard_axes);
    unit.members.reserve(group.parameters.size());
    for (int member : group.parameters) {
      const Parameter& parameter = program.parameters[member];
      const TensorType type = LocalType(parameter.input.type, parameter.placement, program.mesh);
      members_[member] = &unit.members.emplace_back(member, type.elements(),
                                                    group.storage.ShardElements(type, program.mesh),
                                                    parameter.gathers_fp8);
      unit.shard_elements = CheckedSum(unit.shard_elements, unit.members.back().shard_elements);
      unit.stored_dtype = type.dtype;
    }
    unit.compute_dtype = group.compute_dtype.value_or(unit.stored_dtype);
    unit.reduce_dtype = group.reduce_dtype.value_or(unit.compute_dtype);
    if (unit.storage.on_host) continue;
    unit.stored = Buffer(unit.shard_elements, unit.stored_dtype, &MemoryByKind::parameter_bytes);
  }
  if (program.prefetch_depth > 1) ListPrefetches(program, stage);
}

// A segment's outermost unit prefetches all those of its neighbours, the nearest first.
void Fsdp::ListPrefetches(const Program& program, const Stage& stage) {
  std::vector<std::vector<int>> segments;
  for (int index = stage.begin; index < stage.end; ++index) {
    std::vector<int> groups = program.segments[index].groups;
    std::erase_if(groups, [&](int group) { return !units_.contains(group); });
    if (!groups.empty()) segments.push_back(std::move(groups));
  }
  for (size_t distance = 1; distance <= program.prefetch_depth; ++distance) {
    for (size_t index = distance; index < segments.size(); ++index) {
      const std::vector<int>&earlier = segments[index - distance], &later = segments[index];
      std::ranges::copy(later, std::back_inserter(units_.at(earlier.front()).ahead));
      std::ranges::copy(earlier, std::back_inserter(units_.at(later.front()).behind));
    }
  }
}

void Fsdp::GatherAhead(int group) {
  Unit& unit = units_.at(group);
  StartGather(unit, Stream::kCompute);
  FinishGather(unit);
}

void Fsdp::PreForward(int group) {
  Unit& unit = units_.at(group);
  if (unit.gathered.empty()) last_received_ = FinishGather(unit);
  for (int other : unit.ahead) StartGather(units_.at(other));
}

void Fsdp::PostForward(int group) {
  Unit& unit = units_.at(group);
  // A replicated unit always holds.
  if (!unit.storage.holds() && unit.shards > 1) unit.gathered.clear();
  unit.positions.push_back(forward_order_.size());
  forward_order_.push_back(&unit);
}

bool Fsdp::Regather(int group) {
  Unit& unit = units_.at(group);
  unit.is_borrowed = unit.gathered.empty();
  FinishGather(unit);
  return unit.is_borrowed;
}

void Fsdp::Release(int group) {
  Unit& unit = units_.at(group);
  if (unit.is_borrowed) unit.gathered.clear();
}

void Fsdp::PreBackward(int group) {
  Unit& unit = units_.at(group);
  if (std::exchange(unit.began_backward, true)) return;
  FinishGather(unit);
  for (int other : unit.behind) StartGather(units_.at(other));
  if (!unit.behind.empty() || unit.positions.empty()) return;
  const size_t position = unit.positions.back();
  unit.positions.pop_back();
  if (position > 0) StartGather(*forward_order_[position - 1]);
}

void Fsdp::PostBackward(int group, const Action& action) {
  Unit& unit = units_.at(group);
  unit.ended_backward = true;
  AddToSums(unit);
  const bool is_last = action.reduces || (action.is_last && unit.storage.reduces_each);
  if (is_last || unit.storage.gather != Gather::kPerStep) unit.gathered.clear();
  if (is_last || unit.storage.reduces_each) return Reduce(unit, is_last);
  StartSums(unit);
}

void Fsdp::SetAside(int group) {
  AddToSums(units_.at(group));
  StartSums(units_.at(group));
}

void Fsdp::AddToSums(Unit& unit) {
  for (Member& member : unit.members) {
    if (!member.sum || !member.gradient) continue;
    // The CPU casts a term before it adds it.
    if (device_ == DeviceType::kCpu) Buffer(member.elements, unit.reduce_dtype);
    member.gradient = {};
  }
}

void Fsdp::StartSums(Unit& unit) {
  for (Member& member : unit.members) {
    member.gradient.Relabel(&MemoryByKind::gradient_bytes);
    if (!member.gradient || unit.reduce_dtype == unit.compute_dtype) continue;
    member.sum = Buffer(member.elements, unit.reduce_dtype, &MemoryByKind::gradient_bytes);
    member.gradient = {};
  }
}

void Fsdp::FinishBackward(const Action& action) {
  for (int group : groups_) {
    Unit& unit = units_.at(group);
    if (!unit.ended_backward) PostBackward(group, action);
    unit.began_backward = unit.ended_backward = false;
    unit.received = {};  // Fetched ahead for a backward that never came.
    unit.summed = {};
    unit.positions.clear();
  }
  forward_order_.clear();
  last_sent_ = {};
}

void Fsdp::MakeGradients(const std::set<int>& parameters) {
  for (auto& [group, unit] : units_) {
    if (unit.storage.on_host) continue;
    int64_t elements = 0;
    for (const Member& member : unit.members) {
      if (parameters.contains(member.parameter)) elements += member.shard_elements;
    }
    unit.gradients = Buffer(elements, unit.stored_dtype, &MemoryByKind::gradient_bytes);
  }
}

void Fsdp::DropGradients() {
  for (auto& [group, unit] : units_) unit.gradients = {};
}

Memory::Block* Fsdp::Gradient(int parameter) {
  const auto found = members_.find(parameter);
  return found == members_.end() ? nullptr : &found->second->gradient;
}

void Fsdp::StartGather(Unit& unit, Stream stream) {
  if (!unit.gathered.empty() || unit.received || unit.shards == 1) return;
  const auto buffer = [&](int64_t bytes) {
    return memory_.Allocate(bytes, &MemoryByKind::gathered_bytes, stream);
  };
  std::vector<Memory::Block> sent;  // Each shard in float8, and one cast of all the others.
  int64_t narrow = 0;
  for (const Member& member : unit.members) {
    if (!member.gathers_fp8) continue;
    sent.push_back(buffer(member.shard_elements));
    narrow += member.shard_elements;
  }
  const int64_t wide = CheckedProduct(unit.shard_elements - narrow, unit.compute_dtype.bytes());
  const bool casts = unit.compute_dtype != unit.stored_dtype;
  if (unit.storage.on_host) {  // It fetches and casts one shard at a time.
    for (const Member& member : unit.members) {
      Memory::Block fetched = buffer(member.shard_elements * unit.stored_dtype.bytes());
      sent.push_back(casts ? buffer(member.shard_elements * unit.compute_dtype.bytes())
                           : std::move(fetched));
    }
  } else if (casts) {
    sent.push_back(buffer(wide));
  }
  unit.received = buffer(CheckedProduct(narrow + wide, unit.shards));
}

// Returns the all-gather's output, which the caller frees.
Memory::Block Fsdp::FinishGather(Unit& unit) {
  if (!unit.gathered.empty()) return {};
  StartGather(unit);
  // A replicated unit casts and then copies one parameter at a time.
  const bool casts = unit.shards == 1 && unit.compute_dtype != unit.stored_dtype;
  Memory::Block cast;
  std::vector<Memory::Block> unordered;  // Shards of a later dimension first lie one after another.
  for (const Member& member : unit.members) {
    if (casts) cast = Buffer(member.elements, unit.compute_dtype);
    const DType dtype = member.gathers_fp8 ? *DType::Named("uint8") : unit.compute_dtype;
    unit.gathered.push_back(Buffer(CheckedProduct(member.shard_elements, unit.shards), dtype));
    if (unit.storage.shard_dim > 0)
      unordered.push_back(Buffer(member.elements, unit.compute_dtype));
  }
  return std::move(unit.received);
}

void Fsdp::Reduce(Unit& unit, bool is_last) {
  last_sent_ = {};
  std::vector<Member*> members;
  int64_t elements = 0;
  for (Member& member : unit.members) {
    if (!member.gradient && !member.sum) continue;
    members.push_back(&member);
    elements += member.shard_elements;
  }
  if (members.empty()) return;

  Memory::Block unordered;  // As `last` below, for the loop that puts shards one after another.
  for (Member* member : members) {
    if (unit.storage.shard_dim == 0) break;
    const DType dtype = member->sum ? unit.reduce_dtype : unit.compute_dtype;
    Memory::Block& gradient = member->sum ? member->sum : member->gradient;
    unordered = std::move(gradient);
    gradient = Buffer(member->elements, dtype);
  }
  last_sent_ = Buffer(elements * unit.shards, unit.reduce_dtype);
  if (device_ == DeviceType::kCpu) CopyIn(unit, members);
  Memory::Block last;
  for (Member* member : members) last = std::move(member->sum ? member->sum : member->gradient);
  // A loop variable of `foreach_reduce` holds the last gradient to the end.
  if (unit.shards == 1 || unordered) last = {};

  Memory::Block result =
      Buffer(elements, unit.reduce_dtype, &MemoryByKind::gradient_bytes, Stream::kReduceScatter);
  // It divides by the factor, though that is 1.
  if (unit.shards == 1)
    Buffer(elements, unit.reduce_dtype, &MemoryByKind::gathered_bytes, Stream::kReduceScatter);
  const bool has_replicas = !unit.storage.replicate_axes.empty();
  if (has_replicas && !is_last) {
    if (!unit.partial) unit.partial = std::move(result);
    return;
  }
  if (unit.reduce_dtype != unit.stored_dtype) {
    Memory::Block cast = Buffer(elements, unit.stored_dtype, &MemoryByKind::gradient_bytes,
                                has_replicas ? Stream::kAllReduce : Stream::kReduceScatter);
    if (has_replicas) unit.summed = std::move(result);
    result = std::move(cast);
  }
  if (!unit.gradients && !unit.storage.on_host) unit.gradients = std::move(result);
  unit.partial = {};
}

// The CPU's copy into the flat buffer first pads the uneven gradients, and casts through a copy.
void Fsdp::CopyIn(const Unit& unit, const std::vector<Member*>& members) {
  const DType dtype = members.front()->sum ? unit.reduce_dtype : unit.compute_dtype;
  int64_t uneven = 0, largest = 0;
  for (const Member* member : members) {
    const int64_t padded = member->shard_elements * unit.shards;
    if (padded != member->elements) uneven += padded;
    largest = std::max(largest, padded);
  }
  Buffer(uneven + (dtype != unit.reduce_dtype ? largest : 0), dtype);
}

Memory::Block Fsdp::Buffer(int64_t elements, DType dtype, Memory::Kind kind, Stream stream) {
  return memory_.Allocate(CheckedProduct(elements, dtype.bytes()), kind, stream);
}

}  // namespace meshplan

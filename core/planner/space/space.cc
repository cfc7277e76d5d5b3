#include "core/planner/space/space.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/container/flat_hash_map.h"
#include "core/base/status.h"
#include "core/graph/key.h"
#include "core/planner/space/segment_costs.h"

namespace meshplan {
namespace {

// Equal for segments that have the same options at the same costs.
Key KeyOf(const Model& model, const Pins& pins, int index) {
  const Partition::Segment& segment = model.partition.segments[index];
  Key key;
  key.Add(pins.keep[index] ? static_cast<int>(*pins.keep[index]) : -1);
  key.Add(pins.offload[index].value_or(false));
  key.Add(segment.input.has_value()).Add(segment.output == model.graph.outputs.front());
  key.Add(pins.inputs[index].split_dims).Add(pins.inputs[index + 1].split_dims);
  absl::flat_hash_map<ValueId, int64_t> numbers;
  const auto number = [&](ValueId value) {
    const auto [found, is_new] = numbers.try_emplace(value, numbers.size());
    if (!is_new) return found->second;
    key.Add(model.type(value)).Add(model.trace.storage_bytes[model.storage(value)]);
    key.Add(model.requires_grad(value)).Add(model.reads_batch[value]);
    key.Add(model.partition.searched[value])
        .Add(model.partition.tied[value])
        .Add(model.partition.carried[value]);
    // The readers of a segment's input and output are counted by their own segments.
    key.Add(value == segment.input || value == segment.output ? 0 : model.readers[value].size());
    for (const BlockCounts& counts : model.value_blocks[value]) key.Add(counts);
    key.Add(model.input(value) ? static_cast<int>(model.input(value)->kind) : -1);
    if (model.input(value)) {
      const ParameterPin& pin = pins.parameters[value];
      key.Add(pin.split_dims).Add(pin.sharded ? *pin.sharded : -1).Add(Owns(model, index, value));
      key.Add(pin.on_host ? *pin.on_host : -1);
      key.Add(model.input(value)->stored().name()).Add(pin.resident.has_value());
      if (const auto& resident = pin.resident) {
        const Axes& sharded = resident->storage.shard_axes;
        key.Add(std::vector{resident->placement}).Add(Shape(sharded.begin(), sharded.end()));
        key.Add(resident->storage.shard_dim);
      }
    }
    return found->second;
  };
  if (segment.input) number(*segment.input);
  for (NodeId id : segment.nodes) {
    key.Add(model.graph.nodes[id], number);
    key.Add(pins.queries.contains(id) ? pins.queries.at(id).split_dims : Shape());
    for (ValueId output : model.graph.nodes[id].outputs) number(output);
  }
  return key.Add(number(segment.output));
}

// Whether the host takes longer to queue the model's kernels than the mesh takes to run them.
// `firsts` has the first segment of each subproblem.
bool IsHostBound(const Model& model, absl::Span<const int> stages, absl::Span<const int> firsts,
                 const Timing& timing) {
  double lead = 0;
  for (int subproblem = 0; subproblem < firsts.size(); ++subproblem) {
    const int64_t count = std::ranges::count(stages, subproblem);
    for (NodeId id : model.partition.segments[firsts[subproblem]].nodes) {
      for (const Work* work : {&model.trace.nodes[id].forward, &model.trace.nodes[id].backward}) {
        lead += count * (timing.Seconds(*work) / DevicesOf(timing.mesh()) -
                         HostWorkOf(*work).SecondsOn(timing.device()));
      }
    }
  }
  return lead < 0;
}

}  // namespace

absl::StatusOr<Space> MakeSpace(const Model& model, const Pins& pins, Optimizer optimizer,
                                const Timing& timing, Runner& runner) {
  Space space{.mesh = timing.mesh()};
  absl::flat_hash_map<std::string, int> known;
  std::vector<int> firsts;
  for (int index = 0; index < model.partition.segments.size(); ++index) {
    const auto [found, is_new] = known.try_emplace(KeyOf(model, pins, index).bytes(), known.size());
    space.problem.stages.push_back(found->second);
    if (is_new) firsts.push_back(index);
    if (!absl::c_binary_search(model.partition.stage_starts, index))
      space.problem.uncut.insert(index);
  }
  NodeCostCache node_costs(model, timing, runner);
  const bool is_host_bound = IsHostBound(model, space.problem.stages, firsts, timing);
  const Rows rows = absl::c_linear_search(model.partition.carried, true) ? FindRows(model) : Rows();
  const SpaceContext context{model, pins, optimizer, timing, node_costs, is_host_bound, rows};
  for (int index : firsts) {
    ASSIGN_OR_RETURN(SegmentSpace segment, MakeSegmentSpace(context, index));
    segment.keep_choices.push_back(segment.keep_choices.back());
    segment.keep_choices.back().keeps_input = false;
    space.relaxed.subproblems.push_back(CostSegment(context, index, segment));
    space.problem.subproblems.emplace_back(space.relaxed.subproblems.back()).variants.pop_back();
    segment.keep_choices.pop_back();
    space.segments.push_back(std::move(segment));
  }
  space.relaxed.stages = space.problem.stages;
  const Model& whole = model.part ? *model.part->whole : model;
  for (const Input& input : whole.graph.inputs) {
    if (input.kind != InputKind::kParameter) {
      space.fixed_bytes += input.type.bytes();
    } else if (whole.readers[input.value].empty()) {
      space.fixed_bytes += input.type.elements() * input.stored().bytes();
    }
  }
  return space;
}

Layout LayoutOf(const Space& space, const Solution& solution, const Model& model) {
  Layout layout{.mesh = space.mesh};
  layout.strategies.resize(model.graph.nodes.size());
  for (int index = 0; index < solution.choices.size(); ++index) {
    ApplyChoice(space.segments[space.problem.stages[index]], solution.choices[index], model, index,
                layout);
  }
  for (const auto& [parameter, storage] : layout.storage) {
    if (storage.can_gather_fp8() && UseOf(model, parameter).gathers_fp8 &&
        layout.MultipliesInFp8(parameter, model))
      layout.gathered_in_fp8.insert(parameter);
  }
  return layout;
}

}  // namespace meshplan

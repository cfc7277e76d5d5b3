#include "core/planner/space/segment_space.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "core/base/status.h"
#include "core/planner/constraints/row_shares.h"
#include "core/planner/space/parameter_options.h"

namespace meshplan {
namespace {

Variable AddVariable(SegmentSpace& space, size_t domain) {
  space.domains.push_back(static_cast<int>(domain));
  return static_cast<Variable>(space.domains.size()) - 1;
}

std::vector<Placement> PlacementsOf(const SpaceContext& context, ValueId value) {
  const Model& model = context.model;
  const Mesh& mesh = context.timing.mesh();
  if (value == model.graph.outputs.front()) return {Placement(mesh.size())};
  std::vector<Placement> placements =
      Placements(model.type(value).shape, model.value_blocks[value], mesh);
  std::erase_if(placements,
                [&](const Placement& each) { return !FitsDigits(model.type(value), each, mesh); });
  if (context.pins.roles) context.pins.roles->NarrowValue(value, placements);
  return placements;
}

// The chain of choices has room for one value between two segments. So what is carried beside it
// is split by rows as far as it can be, and else leaves its readers' gradients to be summed once.
Placement CarriedPlacement(const SpaceContext& context, ValueId value) {
  const auto merit = [&](const Placement& placement) {
    std::vector<int> by_axis;
    for (const auto& [kind, split] : placement) {
      const bool has_rows = kind == AxisPlacement::kShard && context.rows.Splits(value, split);
      by_axis.push_back(has_rows ? 2 : kind == AxisPlacement::kBroadcast);
    }
    return by_axis;
  };
  return std::ranges::max(PlacementsOf(context, value), {}, merit);
}

// Those of a value that several nodes read.
std::vector<Placement> SharedPlacements(const SpaceContext& context, ValueId value) {
  if (context.model.partition.carried[value]) return {CarriedPlacement(context, value)};
  return PlacementsOf(context, value);
}

// Those of the value that enters a segment, or leaves the last.
absl::StatusOr<std::vector<Placement>> BoundaryOf(const SpaceContext& context, int segment,
                                                  ValueId value) {
  const PlacementPin& pin = context.pins.inputs[segment];
  std::vector<Placement> placements =
      pin.split_dims.empty() ? SharedPlacements(context, value) : PlacementsOf(context, value);
  std::erase_if(placements, [&](const Placement& placement) { return !pin.Allows(placement); });
  if (!placements.empty()) return placements;
  return Invalid(pin.source, " cannot hold for the input ",
                 Quoted(context.model.graph.value_names[value]), " of shape [",
                 absl::StrJoin(context.model.type(value).shape, ", "),
                 "]: an axis must divide its dimension");
}

// A pinned placement binds the parameter's readers too. Otherwise they could gather it and run as
// if it were not pinned.
const PlacementPin* BrokenPin(const SpaceContext& context, NodeId id,
                              const std::vector<ValueId>& operands, const Strategy& strategy) {
  const auto queries = context.pins.queries.find(id);
  if (queries != context.pins.queries.end() && !queries->second.Allows(strategy.operands.front())) {
    return &queries->second;
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!context.model.input(operands[i])) continue;
    const ParameterPin& pin = context.pins.parameters[operands[i]];
    if (!pin.Allows(strategy.operands[i])) return &pin;
  }
  return nullptr;
}

// Whether the size before its last follows from values, or from the rows of a micro-batch.
bool HasCounts(const Model& model, ValueId value) {
  const Sizes& sizes = model.type(value).sizes;
  return model.symbols && sizes.size() > 1 &&
         std::ranges::any_of(sizes.end()[-2].digits(), [&](const Digit& digit) {
           if (!digit.varies()) return false;
           const auto op = (*model.symbols)[digit.symbol].op;
           return op == Symbol::kCount || op == Symbol::kPart;
         });
}

absl::StatusOr<SegmentSpace::NodeChoice> ChooseNode(const SpaceContext& context, NodeId id) {
  const Model& model = context.model;
  const Node& node = model.graph.nodes[id];
  const std::vector<ValueId> operands = node.Operands();
  const bool on_parameters_alone = !model.reads_batch[node.outputs.front()];
  std::vector<Strategy> strategies = Strategies(model.rules[id], model.factor_blocks[id],
                                                context.timing.mesh(), on_parameters_alone);
  if (context.pins.roles) context.pins.roles->NarrowNode(id, strategies);
  if (const Rows* rows = context.pins.unequal_rows) KeepOwnRows(model, *rows, id, strategies);
  if (HasCounts(model, operands.front())) {  // A device would not know the others' shares.
    std::erase_if(strategies, [](const Strategy& x) {
      return x.implementation && x.implementation->moves_rows;
    });
  }
  if (node.autocast && model.type(node.outputs.front()).dtype == *node.autocast &&
      !context.pins.sums_under_autocast) {
    std::erase_if(strategies, [](const Strategy& strategy) {
      return !AxesOf(strategy.outputs.front(), AxisPlacement::kPartial).empty();
    });
  }
  const auto broken_by = [&](const Strategy& strategy) {
    return BrokenPin(context, id, operands, strategy);
  };
  // A view or a fused op that cannot keep its parameter's split gets it resharded.
  const bool is_fused = node.body || node.op == kLinearCrossEntropyOp || node.op == "aten.rms_norm";
  const bool is_bound =
      (operands.size() > 1 && !is_fused) || !std::ranges::all_of(strategies, broken_by);
  SegmentSpace::NodeChoice choice;
  const PlacementPin* broken = nullptr;
  for (Strategy& strategy : strategies) {
    if (const PlacementPin* pin = is_bound ? broken_by(strategy) : nullptr) {
      broken = pin;
    } else if (const std::optional<NodeCost> cost = context.node_costs.OfNode(id, strategy)) {
      choice.strategies.push_back(std::move(strategy));
      choice.costs.push_back(*cost);
    }
  }
  if (!choice.strategies.empty()) return choice;
  return Invalid(Mention(node), " cannot run ",
                 broken ? absl::StrCat("with the placement of ", broken->source) : "on its own");
}

}  // namespace

bool Owns(const Model& model, int segment, ValueId parameter) {
  return model.readers[parameter].front() >= model.partition.segments[segment].nodes.front();
}

absl::StatusOr<SegmentSpace> MakeSegmentSpace(const SpaceContext& context, int index) {
  const Model& model = context.model;
  const Partition::Segment& segment = model.partition.segments[index];
  SegmentSpace space;
  space.keep_choices = KeepOptions(model, segment, context.pins.keep[index]);
  space.offloads = context.pins.offload[index].value_or(false);
  if (segment.input) {
    ASSIGN_OR_RETURN(space.input, BoundaryOf(context, index, *segment.input));
  }
  ASSIGN_OR_RETURN(const std::vector<Placement> leaving,
                   BoundaryOf(context, index + 1, segment.output));
  space.domains = {segment.input ? static_cast<int>(space.input.size()) : 1, 1};

  for (ValueId parameter : segment.parameters) {
    ASSIGN_OR_RETURN(
        std::vector<ParameterOption> options,
        ParameterOptions(model, parameter, context.pins, context.optimizer, context.timing));
    if (!Owns(model, index, parameter)) options.resize(1);
    space.parameters.push_back({AddVariable(space, options.size()), std::move(options)});
  }
  for (NodeId id : segment.nodes) {
    ASSIGN_OR_RETURN(SegmentSpace::NodeChoice choice, ChooseNode(context, id));
    choice.variable = AddVariable(space, choice.strategies.size());
    for (ValueId operand : model.graph.nodes[id].Operands()) {
      if (!model.partition.carried[operand] || model.producers[operand] >= segment.nodes.front() ||
          operand == segment.input || space.carried.contains(operand))
        continue;
      space.carried[operand] = {AddVariable(space, 1), SharedPlacements(context, operand)};
    }
    for (ValueId output : model.graph.nodes[id].outputs) {
      auto& shared = choice.shared.emplace_back();
      if (output != segment.output && model.readers[output].size() <= 1) continue;
      std::vector<Placement> placements =
          output == segment.output ? leaving : SharedPlacements(context, output);
      const Variable variable = output == segment.output ? kOutput : AddVariable(space, 0);
      space.domains[variable] = static_cast<int>(placements.size());
      shared = {variable, std::move(placements)};
    }
    space.nodes.push_back(std::move(choice));
  }
  return space;
}

void ApplyChoice(const SegmentSpace& space, const Choice& choice, const Model& model, int index,
                 Layout& layout) {
  const Partition::Segment& segment = model.partition.segments[index];
  for (size_t i = 0; i < segment.parameters.size(); ++i) {
    if (!Owns(model, index, segment.parameters[i])) continue;
    const auto& [variable, options] = space.parameters[i];
    layout.shared[segment.parameters[i]] = options[choice.values[variable]].placement;
    layout.storage[segment.parameters[i]] = options[choice.values[variable]].storage;
  }
  for (size_t position = 0; position < segment.nodes.size(); ++position) {
    const SegmentSpace::NodeChoice& node = space.nodes[position];
    const NodeId id = segment.nodes[position];
    layout.strategies[id] = &node.strategies[choice.values[node.variable]];
    for (size_t i = 0; i < node.shared.size(); ++i) {
      if (!node.shared[i]) continue;
      const auto& [variable, placements] = *node.shared[i];
      layout.shared[model.graph.nodes[id].outputs[i]] = placements[choice.values[variable]];
    }
  }
  const KeepChoice& keep_choice = space.keep_choices[choice.variant];
  const Region region{segment.nodes.front(), segment.nodes.back() + 1,
                      keep_choice.mode != KeepMode::kAll, space.offloads};
  if (region.recompute || region.offload) layout.checkpoints.regions.push_back(region);
  for (int position : keep_choice.kept) layout.checkpoints.keep.push_back(segment.nodes[position]);
}

}  // namespace meshplan

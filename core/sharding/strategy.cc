#include "core/sharding/strategy.h"

#include <optional>
#include <utility>

#include "absl/algorithm/container.h"

namespace meshplan {
namespace {

// A strategy is a placement of the rule's loop nest, seen as a tensor with a dimension per factor.

Strategy FromLoops(const Rule& rule, const Placement& loops) {
  const auto place = [&](const Rule::Tensor& tensor, auto kind_without_factor) {
    Placement placement = loops;
    for (AxisPlacement& axis : placement) {
      if (axis.kind != AxisPlacement::kShard) continue;
      if (const std::optional<Split> found = rule.Locate(tensor, axis.split.dim)) {
        axis.split = {found->dim, found->blocks * axis.split.blocks};
      } else {
        axis = {kind_without_factor(axis.split.dim)};
      }
    }
    return placement;
  };
  Strategy strategy{.split_axes = AxesOf(loops, AxisPlacement::kShard)};
  for (int axis : strategy.split_axes) {
    if (rule.factors[loops[axis].split.dim].lowered) strategy.lowered_axes.push_back(axis);
  }
  for (int i = 0; i < rule.operands.size(); ++i) {
    strategy.operands.push_back(place(rule.operands[i], [&](int factor) {
      const bool added_once = rule.addend == i && !rule.Locate(rule.outputs.front(), factor);
      return added_once ? AxisPlacement::kPartial : AxisPlacement::kBroadcast;
    }));
  }
  for (const Rule::Tensor& output : rule.outputs) {
    strategy.outputs.push_back(place(output, [&](int) {
      return rule.never_sums ? AxisPlacement::kBroadcast : AxisPlacement::kPartial;
    }));
  }
  return strategy;
}

// The split of the next axis at `wanted`, or just inside the earlier axes that are already there.
std::optional<Split> Fit(Split wanted, int64_t size, const Placement& earlier, const Mesh& mesh) {
  const int devices = mesh[earlier.size()];
  const Axes axes = AxesOf(earlier, AxisPlacement::kShard);
  for (int axis : axes) {
    if (earlier[axis].split == wanted) wanted.blocks *= mesh[axis];
  }
  const bool disjoint = absl::c_all_of(axes, [&](int axis) {
    return AreDisjoint(earlier[axis].split, mesh[axis], wanted, devices);
  });
  if (!disjoint || size == 0 || size % wanted.blocks != 0 || size / wanted.blocks % devices != 0) {
    return std::nullopt;
  }
  return wanted;
}

std::vector<Placement> Enumerate(const Shape& sizes, const std::vector<BlockCounts>& blocks,
                                 const Mesh& mesh, bool with_broadcast) {
  std::vector<Placement> placements = {{}};
  for (int devices : mesh) {
    std::vector<Placement> longer;
    for (const Placement& earlier : placements) {
      std::vector<AxisPlacement> options = {{}};
      if (with_broadcast && devices > 1) options.push_back({AxisPlacement::kBroadcast});
      for (int dim = 0; dim < sizes.size() && devices > 1; ++dim) {
        for (int64_t count : blocks[dim]) {
          const std::optional<Split> split = Fit({dim, count}, sizes[dim], earlier, mesh);
          if (split &&
              !absl::c_linear_search(options, AxisPlacement{AxisPlacement::kShard, *split})) {
            options.push_back({AxisPlacement::kShard, *split});
          }
        }
      }
      for (const AxisPlacement& option : options) longer.emplace_back(earlier).push_back(option);
    }
    placements = std::move(longer);
  }
  return placements;
}

// Gives the axes that `loops` has left the splits of one tensor, where the rule allows without its
// lowering.
void Adopt(const Rule& rule, const Rule::Tensor& tensor, const Placement& placement,
           const Mesh& mesh, Placement& loops) {
  for (int axis : AxesOf(placement, AxisPlacement::kShard)) {
    const Split& split = placement[axis].split;
    int64_t before = 1;
    for (int factor : tensor[split.dim]) {
      const auto& [extent, whole, lowered] = rule.factors[factor];
      const int64_t size = extent.bound();
      const Split loop{factor, split.blocks / before};
      const auto is_in_the_way = [&](int other) {
        return other == axis || !AreDisjoint(loops[other].split, mesh[other], loop, mesh[axis]);
      };
      if (!whole && !lowered && split.blocks % before == 0 &&
          size % (loop.blocks * mesh[axis]) == 0 &&
          absl::c_none_of(AxesOf(loops, AxisPlacement::kShard), is_in_the_way)) {
        loops[axis] = {AxisPlacement::kShard, loop};
      }
      before *= size;
    }
  }
}

// Along one of the axes that split the tokens, or along the innermost few of them together.
void AddDealtExperts(const Rule& rule, const Strategy& strategy, const Mesh& mesh,
                     std::vector<Strategy>& strategies) {
  const Rule::Dimension& experts = rule.operands[*rule.first_of_experts].front();
  const auto deal_along = [&](const Axes& axes) {
    if (experts.empty() || rule.factors[experts.front()].size.bound() % GroupSize(mesh, axes) != 0)
      return;
    const Placement split = Parts{mesh, axes}.Placed(AxisPlacement::kShard);
    Strategy& dealt = strategies.emplace_back(strategy);
    dealt.lowered_axes = axes;
    for (size_t i = *rule.first_of_experts; i < dealt.operands.size(); ++i) {
      for (int axis : axes) dealt.operands[i][axis] = split[axis];
    }
  };
  for (Axes axes = AxesOf(strategy.operands.front(), AxisPlacement::kShard); !axes.empty();
       axes.erase(axes.begin())) {
    deal_along({axes.front()});
    if (axes.size() > 1) deal_along(axes);
  }
}

Placement LoopsOfOperands(const Rule& rule, absl::Span<const Placement> operands,
                          const Mesh& mesh) {
  Placement loops(mesh.size());
  for (size_t i = 0; i < operands.size(); ++i)
    Adopt(rule, rule.operands[i], operands[i], mesh, loops);
  return loops;
}

}  // namespace

std::vector<Strategy> Strategies(const Rule& rule, std::vector<BlockCounts> blocks,
                                 const Mesh& mesh, bool pass_partial_gradients) {
  Shape sizes;
  for (const Rule::Factor& factor : rule.factors) {
    if (factor.lowered) blocks[sizes.size()] = {1};
    sizes.push_back(factor.whole ? 1 : factor.size.bound());
  }
  std::vector<Strategy> strategies;
  for (const Placement& loops : Enumerate(sizes, blocks, mesh, pass_partial_gradients)) {
    const Strategy plain = FromLoops(rule, loops);
    for (const std::optional<Implementation>& each : rule.implementations) {
      if (each && each->moves_rows && plain.lowered_axes.empty()) continue;
      Strategy strategy = plain;
      strategy.implementation = each;
      if (each && each->place && !each->place(rule, mesh, strategy)) continue;
      strategies.push_back(strategy);
      if (rule.first_of_experts) AddDealtExperts(rule, strategy, mesh, strategies);
    }
  }
  return strategies;
}

Strategy StrategyFollowing(const Rule& rule, absl::Span<const Placement> operands,
                           const Mesh& mesh) {
  return FromLoops(rule, LoopsOfOperands(rule, operands, mesh));
}

Strategy StrategyFor(const Rule& rule, int output, const Placement& wanted, const Mesh& mesh,
                     absl::Span<const Placement> operands) {
  Placement loops = LoopsOfOperands(rule, operands, mesh);
  Adopt(rule, rule.outputs[output], wanted, mesh, loops);
  return FromLoops(rule, loops);
}

std::vector<Placement> Placements(const Shape& shape, const std::vector<BlockCounts>& blocks,
                                  const Mesh& mesh) {
  return Enumerate(shape, blocks, mesh, /*with_broadcast=*/true);
}

}  // namespace meshplan

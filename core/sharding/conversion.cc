#include "core/sharding/conversion.h"

#include <optional>
#include <utility>

namespace meshplan {
namespace {

using enum CollectiveKind;

// What the devices of an axis hold of one tensor, be it a value or a gradient.
enum Holding { kWholes, kTerms, kParts };

// By AxisPlacement::Kind.
constexpr Holding kOfValue[] = {kWholes, kWholes, kTerms, kParts};
constexpr Holding kOfGradient[] = {kWholes, kTerms, kWholes, kParts};

// By the holdings before and after.
constexpr CollectiveKind kCollectives[3][3] = {
    {kIdentity, kMask, kSlice},
    {kAllReduce, kIdentity, kReduceScatter},
    {kAllGather, kPad, kAllToAll},
};

bool IsShard(const AxisPlacement& axis) { return axis.kind == AxisPlacement::kShard; }

// Whether `axis` can take this split while every axis, itself too, still has its present one.
bool IsFree(const Split& split, int axis, const Placement& now, const Mesh& mesh) {
  for (int other = 0; other < now.size(); ++other) {
    if (IsShard(now[other]) && !AreDisjoint(now[other].split, mesh[other], split, mesh[axis])) {
      return false;
    }
  }
  return true;
}

// The axis to change next, and to what. If every split that is wanted is in the way of another,
// one is gathered to make room.
std::optional<std::pair<int, AxisPlacement>> NextMove(const Placement& now, const Placement& to,
                                                      const Mesh& mesh) {
  std::optional<std::pair<int, AxisPlacement>> best;
  int best_growth = 3;
  // Inner axes go first among equals: they have the fast links, and may shrink the tensor.
  for (int axis = static_cast<int>(now.size()) - 1; axis >= 0; --axis) {
    if (now[axis] == to[axis]) continue;
    const bool blocked = IsShard(to[axis]) && !IsFree(to[axis].split, axis, now, mesh);
    if (blocked && !IsShard(now[axis])) continue;
    const int growth = blocked ? 2 : IsShard(now[axis]) - IsShard(to[axis]);
    // The reverse holds for gathers, of which the last is the largest.
    if (growth < best_growth || (growth == 1 && best_growth == 1)) {
      best_growth = growth;
      best = {axis, blocked ? AxisPlacement() : to[axis]};
    }
  }
  return best;
}

ConversionStep MakeStep(const Placement& now, int axis, const AxisPlacement& next,
                        const Mesh& mesh) {
  const AxisPlacement& last = now[axis];
  // A split's blocks, less those that the other splits at hand have dealt out to other devices.
  const auto local = [&](const AxisPlacement& placement) {
    if (!IsShard(placement)) return Split();
    Split split = placement.split;
    const auto deal_out = [&](const AxisPlacement& other, int devices) {
      if (IsShard(other) && other.split.dim == split.dim &&
          other.split.blocks < placement.split.blocks) {
        split.blocks /= devices;
      }
    };
    for (int other = 0; other < now.size(); ++other) deal_out(now[other], mesh[other]);
    deal_out(next, mesh[axis]);
    return split;
  };
  ConversionStep step{
      .collective = {.axes = {axis},
                     .size = mesh[axis],
                     .forward = kCollectives[kOfValue[last.kind]][kOfValue[next.kind]],
                     .backward = kCollectives[kOfGradient[next.kind]][kOfGradient[last.kind]],
                     .source = local(last),
                     .target = local(next)},
      .after = next};
  for (int other = 0; other < now.size(); ++other) {
    if (IsShard(now[other])) step.input_parts *= mesh[other];
    if (IsShard(other == axis ? next : now[other])) step.output_parts *= mesh[other];
  }
  return step;
}

}  // namespace

absl::InlinedVector<ConversionStep, 4> Conversion(const Placement& from, const Placement& to,
                                                  const Mesh& mesh, bool has_gradient) {
  absl::InlinedVector<ConversionStep, 4> steps;
  Placement now = from;
  while (const auto move = NextMove(now, to, mesh)) {
    const auto& [axis, next] = *move;
    ConversionStep step = MakeStep(now, axis, next, mesh);
    if (!has_gradient) step.collective.backward = kIdentity;
    if (has_gradient || step.collective.forward != kIdentity) steps.push_back(step);
    now[axis] = next;
  }
  return steps;
}

}  // namespace meshplan

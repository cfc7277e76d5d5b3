#include "core/graph/placement.h"

#include <functional>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace meshplan {
namespace {

Size LocalSize(const Size& global, int dim, const Placement& placement, const Mesh& mesh) {
  const Digits whole = global.digits();
  Digits own = whole;
  for (int axis = 0; axis < placement.size(); ++axis) {
    const auto& [kind, split] = placement[axis];
    if (kind != AxisPlacement::kShard || split.dim != dim || whole.empty()) continue;
    const auto [index, blocks] = InDigits(whole, split.blocks);
    own[index].bound /= mesh[axis];
    if (own[index].varies()) own[index].cuts.push_back({axis, blocks});
  }
  return Size(own);
}

}  // namespace

int64_t DevicesOf(const Mesh& mesh) {
  return absl::c_accumulate(mesh, int64_t{1}, std::multiplies());
}

int64_t GroupSize(const Mesh& mesh, const Axes& axes) {
  int64_t size = 1;
  for (int axis : axes) size *= mesh[axis];
  return size;
}

Axes AxesOf(const Placement& placement, AxisPlacement::Kind kind) {
  Axes axes;
  for (int axis = 0; axis < placement.size(); ++axis) {
    if (placement[axis].kind == kind) axes.push_back(axis);
  }
  return axes;
}

DigitSplit InDigits(const Digits& digits, int64_t blocks) {
  DigitSplit split{0, blocks};
  while (split.digit + 1 < digits.size() && split.blocks >= digits[split.digit].bound) {
    split.blocks /= digits[split.digit++].bound;
  }
  return split;
}

bool FitsDigits(const TensorType& type, const Placement& placement, const Mesh& mesh) {
  if (type.sizes.empty()) return true;
  return absl::c_all_of(AxesOf(placement, AxisPlacement::kShard), [&](int axis) {
    const Split& split = placement[axis].split;
    int64_t before = 1;
    for (const Digit& digit : type.sizes[split.dim].digits()) {
      const int64_t after = before * digit.bound;
      if (split.blocks % before == 0 && after % (split.blocks * mesh[axis]) == 0) return true;
      before = after;
    }
    return false;
  });
}

TensorType LocalType(const TensorType& global, const Placement& placement, const Mesh& mesh) {
  TensorType local = global;
  for (int dim = 0; dim < global.sizes.size(); ++dim) {
    local.sizes[dim] = LocalSize(global.sizes[dim], dim, placement, mesh);
  }
  for (int axis : AxesOf(placement, AxisPlacement::kShard)) {
    const int dim = placement[axis].split.dim;
    local.shape[dim] /= mesh[axis];
    if (global.strides.empty() || global.strides[dim] == 0) continue;
    for (int outer = 0; outer < global.rank(); ++outer) {
      if (outer != dim && global.strides[outer] >= global.strides[dim] * global.shape[dim]) {
        local.strides[outer] /= mesh[axis];
      }
    }
  }
  return local;
}

std::string ShardingSpec(const Placement& placement, int rank) {
  std::string spec;
  for (int dim = 0; dim < rank; ++dim) {
    Axes axes = AxesOf(placement, AxisPlacement::kShard);
    absl::erase_if(axes, [&](int axis) { return placement[axis].split.dim != dim; });
    absl::StrAppend(&spec, axes.empty() ? "R" : "S", absl::StrJoin(axes, ""));
  }
  const Axes partial = AxesOf(placement, AxisPlacement::kPartial);
  if (!partial.empty()) absl::StrAppend(&spec, "+P", absl::StrJoin(partial, ""));
  return spec;
}

bool AreDisjoint(const Split& a, int a_size, const Split& b, int b_size) {
  return a.dim != b.dim || b.blocks % (a.blocks * a_size) == 0 ||
         a.blocks % (b.blocks * b_size) == 0;
}

}  // namespace meshplan

#include "core/sharding/conversion.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "core/sharding/strategy.h"
#include "gtest/gtest.h"

namespace meshplan {
namespace {

using enum CollectiveKind;

// A simulation of devices that hold matrices, written from the definitions of placements and
// collectives alone.
using Matrix = std::vector<std::vector<int>>;

int Extent(const Matrix& x, int dim) { return static_cast<int>(dim == 0 ? x.size() : x[0].size()); }

Matrix Transposed(const Matrix& x) {
  Matrix result(Extent(x, 1));
  for (const auto& row : x) {
    for (size_t j = 0; j < row.size(); ++j) result[j].push_back(row[j]);
  }
  return result;
}

Matrix Sum(const std::vector<Matrix>& terms) {
  Matrix sum = terms[0];
  for (const Matrix& term : terms | std::views::drop(1)) {
    for (size_t i = 0; i < sum.size(); ++i) {
      std::ranges::transform(sum[i], term[i], sum[i].begin(), std::plus());
    }
  }
  return sum;
}

Matrix Zeros(const Matrix& like) { return {like.size(), std::vector<int>(Extent(like, 1))}; }

int Owner(int index, int size, int64_t blocks, int n) { return index / (size / blocks / n) % n; }

Matrix Part(const Matrix& x, Split split, int n, int device) {
  if (split.dim == 1) return Transposed(Part(Transposed(x), {0, split.blocks}, n, device));
  Matrix part;
  for (int i = 0; i < x.size(); ++i) {
    if (Owner(i, Extent(x, 0), split.blocks, n) == device) part.push_back(x[i]);
  }
  return part;
}

Matrix Join(std::vector<Matrix> parts, Split split) {
  if (split.dim == 1) {
    std::ranges::transform(parts, parts.begin(), Transposed);
    return Transposed(Join(parts, {0, split.blocks}));
  }
  const int n = static_cast<int>(parts.size()), size = n * Extent(parts[0], 0);
  std::vector<int> taken(n);
  Matrix whole;
  for (int i = 0; i < size; ++i) {
    const int device = Owner(i, size, split.blocks, n);
    whole.push_back(parts[device][taken[device]++]);
  }
  return whole;
}

Matrix Run(CollectiveKind kind, Split source, Split target, std::vector<Matrix> group, int me) {
  const int n = static_cast<int>(group.size());
  if (kind == kPad || kind == kMask) {
    for (int i = 0; i < n; ++i) {
      if (i != (kind == kPad ? me : 0)) group[i] = Zeros(group[i]);
    }
  }
  if (kind == kSlice || kind == kReduceScatter || kind == kAllToAll) {
    for (Matrix& x : group) x = Part(x, target, n, me);
  }
  if (kind == kAllReduce || kind == kReduceScatter) return Sum(group);
  if (kind == kAllGather || kind == kAllToAll || kind == kPad) return Join(group, source);
  return group[me];
}

class Devices {
 public:
  static constexpr int kRows = 12, kColumns = 6;

  // `summed` is the kind of axis along which devices hold terms: these are unequal, and add up
  // to 1.
  Devices(const Mesh& mesh, const Placement& placement, AxisPlacement::Kind summed) : mesh_(mesh) {
    for (int rank = 0; rank < mesh[0] * mesh[1]; ++rank) {
      const auto holds = [&](int dim, int index) {
        return std::ranges::all_of(AxesOf(placement, AxisPlacement::kShard), [&](int axis) {
          const Split& split = placement[axis].split;
          return split.dim != dim || Owner(index, dim == 0 ? kRows : kColumns, split.blocks,
                                           mesh[axis]) == Coordinate(rank, axis);
        });
      };
      int share = 1;
      for (int axis : AxesOf(placement, summed)) {
        share *= Coordinate(rank, axis) == 0 ? 1 - 3 * (mesh[axis] - 1) : 3;
      }
      Matrix& local = held_.emplace_back();
      for (int i = 0; i < kRows; ++i) {
        if (holds(0, i)) local.emplace_back();
        for (int j = 0; j < kColumns; ++j) {
          if (holds(0, i) && holds(1, j)) local.back().push_back(share * (1 + i * kColumns + j));
        }
      }
    }
  }

  void Run(CollectiveKind kind, int axis, Split source = {}, Split target = {}) {
    const std::vector<Matrix> before = held_;
    for (int rank = 0; rank < held_.size(); ++rank) {
      std::vector<Matrix> group;
      for (int peer = 0; peer < held_.size(); ++peer) {
        if (Coordinate(peer, 1 - axis) == Coordinate(rank, 1 - axis)) group.push_back(before[peer]);
      }
      held_[rank] = meshplan::Run(kind, source, target, group, Coordinate(rank, axis));
    }
  }

  // Whether the devices hold the tensor in this placement, in whatever terms.
  bool Hold(const Placement& placement, AxisPlacement::Kind summed) && {
    Placement whole = placement;
    for (int axis : AxesOf(placement, summed)) {
      Run(kAllReduce, axis);
      whole[axis] = {};
    }
    return held_ == Devices(mesh_, whole, summed).held_;
  }

 private:
  int Coordinate(int rank, int axis) const { return axis == 0 ? rank / mesh_[1] : rank % mesh_[1]; }

  Mesh mesh_;
  std::vector<Matrix> held_;
};

std::vector<Placement> AllPlacements(const Mesh& mesh) {
  const std::vector<Placement> whole =
      Placements({Devices::kRows, Devices::kColumns}, {{1, 3}, {1}}, mesh);
  std::vector<Placement> all = whole;
  for (Placement placement : whole) {
    for (int axis : AxesOf(placement, AxisPlacement::kReplicate)) {
      placement[axis] = {AxisPlacement::kPartial};
      all.push_back(placement);
    }
  }
  return all;
}

TEST(Conversion, MovesEveryValueAndGradientBetweenAllPlacements) {
  for (const Mesh& mesh : {Mesh{2, 2}, Mesh{2, 3}}) {
    const std::vector<Placement> placements = AllPlacements(mesh);
    ASSERT_GT(placements.size(), 25);
    for (size_t i = 0; i < placements.size(); ++i) {
      for (size_t j = 0; j < placements.size(); ++j) {
        const Placement &from = placements[i], &to = placements[j];
        const auto steps = Conversion(from, to, mesh, /*has_gradient=*/true);
        Devices values(mesh, from, AxisPlacement::kPartial);
        Devices gradients(mesh, to, AxisPlacement::kBroadcast);
        for (const ConversionStep& step : steps) {
          const Collective& c = step.collective;
          values.Run(c.forward, c.axes.front(), c.source, c.target);
        }
        for (const ConversionStep& step : std::views::reverse(steps)) {
          const Collective& c = step.collective;
          gradients.Run(c.backward, c.axes.front(), c.target, c.source);
        }
        ASSERT_TRUE(std::move(values).Hold(to, AxisPlacement::kPartial)) << i << " to " << j;
        ASSERT_TRUE(std::move(gradients).Hold(from, AxisPlacement::kBroadcast)) << i << " to " << j;
      }
    }
  }
}

TEST(Conversion, ScattersBeforeItGathers) {
  const AxisPlacement rows{AxisPlacement::kShard, {0}}, columns{AxisPlacement::kShard, {1}};
  const auto steps = Conversion({rows, {AxisPlacement::kPartial}}, {{}, columns}, {2, 2}, true);
  ASSERT_EQ(steps.size(), 2);
  EXPECT_EQ(steps[0].collective.forward, kReduceScatter);
  EXPECT_EQ(steps[1].collective.forward, kAllGather);
}

}  // namespace
}  // namespace meshplan

// Clusters whose nodes are of several kinds, and runs of a cluster's ranks.

#ifndef MESHPLAN_CORE_CLUSTER_PARTS_H_
#define MESHPLAN_CORE_CLUSTER_PARTS_H_

#include <cstdint>
#include <vector>

#include "core/cluster/cluster.h"
#include "core/graph/placement.h"

namespace meshplan {

inline constexpr int kMaxParts = 64;

// The cluster of all these, which have no parts themselves.
Cluster Joined(std::vector<Cluster> parts);

// The cluster of so many ranks from `first` on, with the kinds of nodes that they lie on.
Cluster RanksOf(const Cluster& cluster, int64_t first, int64_t count);

// With each class of work taking so many times as long.
Cluster Slowed(Cluster cluster, const ByWork& scales);

// How many more live bytes each of those ranks has room for than any rank of the cluster has.
int64_t ExtraBytes(const Cluster& cluster, int64_t first, int64_t count);

// The positions along axis 0 at which one mesh of a pipeline has ranks of one part.
struct Stretch {
  int part = 0, mesh = 0;
  int begin = 0, end = 0;
};

// For so many meshes on the first ranks of a cluster that has parts.
std::vector<Stretch> Stretches(const Cluster& cluster, const Mesh& mesh, int meshes);

// Neighbouring positions along axis 0, each of which gets at most so many rows of a micro-batch.
struct RowShare {
  int positions = 0;
  int64_t rows = 0;

  auto operator<=>(const RowShare&) const = default;
};
using RowShares = std::vector<RowShare>;  // Of all positions, in order. Empty if they are equal.

// Of any position, and of one in the stretch.
int64_t MostRows(const RowShares& shares);
int64_t MostRows(const RowShares& shares, const Stretch& stretch);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_CLUSTER_PARTS_H_

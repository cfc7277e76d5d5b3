// Clusters whose nodes are of several kinds, and runs of a cluster's ranks.

#ifndef MESHPLAN_CORE_CLUSTER_PARTS_H_
#define MESHPLAN_CORE_CLUSTER_PARTS_H_

#include <cstdint>
#include <vector>

#include "core/cluster/cluster.h"

namespace meshplan {

inline constexpr int kMaxParts = 64;

// The cluster of all these, which have no parts themselves.
Cluster Joined(std::vector<Cluster> parts);

// The cluster of so many ranks from `first` on, with the kinds of nodes that they lie on.
Cluster RanksOf(const Cluster& cluster, int64_t first, int64_t count);

// With the work of all its devices, and all traffic between them, taking so many times as long.
Cluster Slowed(Cluster cluster, double devices, double links);

// How many more live bytes each of those ranks has room for than any rank of the cluster has.
int64_t ExtraBytes(const Cluster& cluster, int64_t first, int64_t count);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_CLUSTER_PARTS_H_

// The checks of a cluster and of a mesh on it. After them, every time that `Timing` gives is
// finite. Errors name the request's field.

#ifndef MESHPLAN_CORE_CLUSTER_VALIDATE_H_
#define MESHPLAN_CORE_CLUSTER_VALIDATE_H_

#include "absl/status/status.h"
#include "core/cluster/cluster.h"
#include "core/graph/placement.h"

namespace meshplan {

// Checks that counts and rates are positive and finite.
absl::Status ValidateCluster(const Cluster& cluster);

// Checks that the mesh has exactly the cluster's devices, or with `may_idle` no more.
absl::Status ValidateMesh(const Mesh& mesh, const Cluster& cluster, int meshes = 1,
                          bool may_idle = false);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_CLUSTER_VALIDATE_H_

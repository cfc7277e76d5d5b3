// What kernels and collectives were measured to reach on one GPU, by shape.
//
// An efficiency is the time that a formula gives, such as a kernel's FLOPs over the best rate,
// divided by the time that was measured. It is a product of small grids over the shape:
//
//     product of [8192, 64] and [64, 4096]   =   grid(depth 64, outputs 2^25) * grid(width 4096)
//
// The numbers are in efficiencies.inc, which `python -m tests.bench.efficiencies` fits to
// measurements. The tables are constant, and live as long as the program.
#ifndef MESHPLAN_CORE_CLUSTER_EFFICIENCY_TABLE_H_
#define MESHPLAN_CORE_CLUSTER_EFFICIENCY_TABLE_H_

#include <string_view>
#include <tuple>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "core/cluster/cluster.h"
#include "core/graph/placement.h"
#include "core/runner/work.h"

namespace meshplan {

// The measures of a shape. The first four are a Kernel's.
struct WorkShape {
  double bytes = 0, depth = 0, width = 0, outputs = 0;
  double devices = 0;  // Of a collective.
};

// Factors at some shapes. Between them, the logarithm of the factor is linear in that of each
// measure. Beyond them it is level.
struct EfficiencyGrid {
  struct Axis {
    double WorkShape::* measure = nullptr;
    double first = 0, last = 0;
    int points = 0;              // At least two, spaced by equal ratios.
    double least = 0, most = 0;  // Of the shapes that were measured.
  };

  std::vector<Axis> axes;
  std::vector<double> factors;  // The last axis varies fastest.
};

struct Efficiency {
  std::vector<EfficiencyGrid> grids;

  double At(const WorkShape& shape) const;
  // Whether each measure is within a factor of 2 of those that were measured.
  bool Covers(const WorkShape& shape) const;
};

// What a kernel computes in, which decides its peak rate.
enum class NumberFormat { kHalf, kTf32, kFloat };

struct EfficiencyTable {
  using KernelKey = std::tuple<Kernel::Family, NumberFormat, /*is_backward*/ bool>;

  Cluster measured_on;  // A preset, whose device names the table.
  absl::flat_hash_map<KernelKey, Efficiency> kernels;
  absl::flat_hash_map<CollectiveKind, Efficiency> collectives;  // Inside a node.
};

// Null if there is none of this name.
const EfficiencyTable* FindEfficiencyTable(std::string_view name);

// In the order in which they stand in for a kernel that a GPU's own table lacks.
const std::vector<EfficiencyTable>& EfficiencyTables();

// Accepts the empty name, and those of tables.
absl::Status ValidateEfficiencyTable(std::string_view name);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_CLUSTER_EFFICIENCY_TABLE_H_

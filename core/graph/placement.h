// How a tensor lies on a mesh of devices, and the collectives that change that.
//
// A placement says for each axis of the mesh what its devices hold, of the value and of its
// gradient. The matrix (rows, columns) on a 2x4 mesh with the placement {shard rows, shard columns}
// leaves each device (rows / 2, columns / 4). A split divides its dimension evenly for
// the largest batch.

#ifndef MESHPLAN_CORE_GRAPH_PLACEMENT_H_
#define MESHPLAN_CORE_GRAPH_PLACEMENT_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "core/graph/tensor_type.h"

namespace meshplan {

inline constexpr int kMaxMeshAxes = 6;

// The sizes of a grid of devices, outermost axis first. Ranks count through it in row-major order.
using Mesh = absl::InlinedVector<int, kMaxMeshAxes>;

// Indices of mesh axes, ascending.
using Axes = absl::InlinedVector<int, kMaxMeshAxes>;

int64_t DevicesOf(const Mesh& mesh);

// The number of devices that differ only along `axes`.
int64_t GroupSize(const Mesh& mesh, const Axes& axes);

// A split of a dimension over n devices. The dimension is viewed as (blocks, n, rest), and device
// i holds index i of the middle. Twelve rows on two devices:
//
//   blocks = 1:  0 0 0 0 0 0 1 1 1 1 1 1
//   blocks = 3:  0 0 1 1 0 0 1 1 0 0 1 1
//
// So a split of `s` survives a view as `(b s)`: it has b blocks there. Two axes on one dimension
// are two digits of its index, and each can be described and changed without the other.
struct Split {
  int dim = 0;
  int64_t blocks = 1;

  auto operator<=>(const Split&) const = default;
};

// Whether two splits, over `a_size` and `b_size` devices, can hold at once.
bool AreDisjoint(const Split& a, int a_size, const Split& b, int b_size);

// What the devices along one mesh axis hold of a value and of its gradient.
struct AxisPlacement {
  enum Kind : uint8_t {
    kReplicate,  // Each holds the whole value, and the whole gradient.
    kBroadcast,  // Each holds the whole value, and a term of the gradient.
    kPartial,    // Each holds a term of the value, and the whole gradient.
    kShard,      // Each holds its part of the value, and of the gradient.
  };

  Kind kind = kReplicate;
  Split split;  // Only for kShard. Its blocks count in the global tensor.

  auto operator<=>(const AxisPlacement&) const = default;
};

// One entry for each mesh axis.
using Placement = absl::InlinedVector<AxisPlacement, 3>;

// The axes on which `placement` is of this kind.
Axes AxesOf(const Placement& placement, AxisPlacement::Kind kind);

// The digit of a dimension that a split falls in, and the split's blocks within that digit.
struct DigitSplit {
  int digit = 0;
  int64_t blocks = 1;
};
DigitSplit InDigits(const Digits& digits, int64_t blocks);

// Whether each split lies within one digit, as it must for any batch but the largest to have it.
bool FitsDigits(const TensorType& type, const Placement& placement, const Mesh& mesh);

// What one device holds of a tensor. Its dimensions lie in memory in the order of the global ones.
TensorType LocalType(const TensorType& global, const Placement& placement, const Mesh& mesh);

// A letter for each dimension: "R", or "S" and its axes. Axes of partial sums follow "+P".
// For example "S0RS1" and "S0R+P1".
std::string ShardingSpec(const Placement& placement, int rank);

enum class CollectiveKind {
  kIdentity,
  kSlice,  // Whole to split.
  kPad,    // Split to partial: the part among zeros.
  kMask,   // Whole to partial: zeros on all but the first device.
  kAllGather,
  kReduceScatter,
  kAllReduce,
  kAllToAll,
  // No conversion needs the rest.
  kMirror,    // Device i and device n - 1 - i swap their tensors.
  kShift,     // Device i sends its tensor to device i + 1, and the last to the first.
  kFromHost,  // Copies a parameter from host memory. It has no axis.
  kToHost,    // Copies that parameter's gradient back.
  kOmit,      // Split to whole, without values: its readers only give it a gradient.
};

// With other devices.
inline bool Communicates(CollectiveKind kind) {
  return CollectiveKind::kAllGather <= kind && kind <= CollectiveKind::kShift;
}
inline bool ReachesHost(CollectiveKind kind) {
  return kind == CollectiveKind::kFromHost || kind == CollectiveKind::kToHost;
}

// A dimension of one symbol, of which a collective changes the device's share.
struct UnevenDimension {
  int dim = 0;
  Size input, output;
  bool operator==(const UnevenDimension&) const = default;
};

// The tokens that an all-to-all sends to their experts, or back. It has a row for each choice.
struct RoutedTokens {
  double choices = 1;      // That a mean token has among these devices.
  double token_share = 1;  // The tokens, over the rows that it sends.

  bool operator==(const RoutedTokens&) const = default;
};

// A change of placement among a group of devices, and the change that the gradient goes through.
struct Collective {
  Axes axes;     // Along which the group's devices differ. They are numbered row-major.
  int size = 1;  // Of the group.
  CollectiveKind forward = CollectiveKind::kIdentity;
  CollectiveKind backward = CollectiveKind::kIdentity;  // With `source` and `target` swapped.
  // How input and output are split, where they are. Blocks count in the smallest local tensor
  // involved: the one that lacks both splits.
  Split source, target;
  std::vector<UnevenDimension> uneven;  // Among the dimensions of those splits.
  // It runs beside the nodes after it, until one reads its result, and in backward beside the same.
  bool overlaps = false;
  std::optional<RoutedTokens> routed;  // Only the time model reads it.

  bool communicates() const { return Communicates(forward) || Communicates(backward); }
  bool operator==(const Collective&) const = default;
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_GRAPH_PLACEMENT_H_

// Finds the parts of a model that widen each token and then narrow it again, by operators that take
// each token by itself:
//
//     student --linear--> logits --log_softmax--+
//                            |                  +--kl_div--> a number for each token
//     teacher --linear--> logits --softmax------+
//                            +--logsumexp------------------> another
//
// Such a part follows an output layer of many classes, or is an MLP that would fill much of the
// memory. Its rows are all dimensions but the last.

#ifndef MESHPLAN_CORE_MODEL_TILED_PARTS_H_
#define MESHPLAN_CORE_MODEL_TILED_PARTS_H_

#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "core/model/model.h"

namespace meshplan {

// A linear layer that widens, and then the copies and the slices of rows that alone follow it.
using Widening = std::vector<NodeId>;

// No wide value leaves it.
struct TiledPart {
  Size rows;
  std::set<NodeId> nodes;
  std::map<NodeId, Widening> widenings;  // Those among the nodes, by their first.
  std::set<NodeId> followers;            // The other nodes before its last that need its results.
  bool is_mlp = false;                   // A linear layer narrows it.
};

// In order, and none begins before another's end. An MLP is one if its wide tensors have at least
// `mlp_bytes`.
std::vector<TiledPart> FindTiledParts(const Model& model, double mlp_bytes);

// The rest is about the nodes of a part.

// Otherwise every row reads all of that operand.
bool HasRows(const Model& model, const Node& node, size_t operand);

// It has a `reduction`.
bool IsLoss(const Node& node);

// For a node that sums or averages over the rows too, "sum" or "mean".
std::optional<std::string_view> TotalOf(const Model& model, const Node& node);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_TILED_PARTS_H_

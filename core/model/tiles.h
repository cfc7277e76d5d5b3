// Finds the parts of a model that widen each token and then narrow it again, by operators that take
// each token by itself. Such a part becomes one node, which can run on some rows at a time:
//
//     student --linear--> logits --log_softmax--+
//                            |                  +--kl_div--> a number for each token
//     teacher --linear--> logits --softmax------+
//                            +--logsumexp------------------> another
//
// That is done for what follows an output layer of many classes, and for an MLP that would fill
// much of the memory. The node splits only its rows over devices.

#ifndef MESHPLAN_CORE_MODEL_TILES_H_
#define MESHPLAN_CORE_MODEL_TILES_H_

#include <optional>

#include "core/model/model.h"

namespace meshplan {

// The model's graph with a `kTiledOp` for each such part, or nothing if it has none. An MLP is one
// if its wide tensors have at least `mlp_bytes` for one row of the batch.
std::optional<Graph> WithTiledParts(const Model& model, double mlp_bytes);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_TILES_H_

// Makes one node of each part of a model that can run on some rows at a time. Such a node splits
// only its rows over devices.

#ifndef MESHPLAN_CORE_MODEL_TILES_H_
#define MESHPLAN_CORE_MODEL_TILES_H_

#include <optional>

#include "core/model/model.h"

namespace meshplan {

// The model's graph with a `kTiledOp` for each of `FindTiledParts`, or nothing if it has none.
std::optional<Graph> WithTiledParts(const Model& model, double mlp_bytes);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_TILES_H_

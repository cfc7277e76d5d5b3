// The pass that joins cheap operators into compiled blocks, such as a norm, a rotary embedding or a
// gated activation.
//
// A block saves only those of its operands that its gradients depend on, and backward computes the
// rest again inside its own kernels. So what it saves is decided here and not by the compiler, and
// the promise holds. No block states a size, so one body serves every shard and every batch.

#ifndef MESHPLAN_CORE_MODEL_COMPILED_BLOCKS_H_
#define MESHPLAN_CORE_MODEL_COMPILED_BLOCKS_H_

#include <map>

#include "core/model/model.h"

namespace meshplan {

// The model's graph, with a node of `kCompiledOp` for each block. None spans two segments.
Graph WithCompiledBlocks(const Model& model, DeviceType device);

// Whether the node's implementations have blocks. A compiled loss writes its chunk's gradient to a
// new buffer, whose pages take the CPU longer than eager's passes over the old one.
bool HasBlocksInside(const Node& node, DeviceType device);

// Those nodes alone, by the id of the last node in each. Their values are the model's.
std::map<NodeId, Node> CompiledBlocks(const Model& model);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_COMPILED_BLOCKS_H_

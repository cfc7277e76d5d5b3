// Finds a loss over many classes together with the linear layer before it, and makes them one node
// that never has to hold the logits.
//
//     logits = linear(h, weight)
//     capped = 30 * tanh(logits / 30)          becomes    linear_cross_entropy(h[:, :-1], weight,
//     cross_entropy(capped[:, :-1], labels)                   labels, scale=1 / 30, cap=30)
//
// The loss is a cross entropy, or a log-softmax from which `nll_loss` or `gather` picks one class.

#ifndef MESHPLAN_CORE_MODEL_FUSION_LOSS_H_
#define MESHPLAN_CORE_MODEL_FUSION_LOSS_H_

#include "core/model/fusion/dataflow.h"

namespace meshplan {

// Appends nodes that give the output of `loss`, if it is such a loss and nothing else reads its
// logits. What computed those is then unused.
bool AppendFusedLoss(const Node& loss, const Dataflow& flow, Graph& graph);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_FUSION_LOSS_H_

// Finds a loss over many classes together with the linear layer before it, and makes them one node
// that never has to hold the logits.
//
//     logits = linear(h, weight)
//     capped = 30 * tanh(logits / 30)          becomes    linear_cross_entropy(h[:, :-1], weight,
//     cross_entropy(capped[:, :-1], labels)                   labels, scale=1 / 30, cap=30)
//
// The loss is a cross entropy, or a log-softmax from which `nll_loss` or `gather` picks one class.

#ifndef MESHPLAN_CORE_MODEL_FUSED_LOSS_H_
#define MESHPLAN_CORE_MODEL_FUSED_LOSS_H_

#include <vector>

#include "core/graph/graph.h"
#include "core/runner/trace.h"

namespace meshplan {

class LossFuser {
 public:
  // The nodes have bound arguments. It refers to them and to the trace.
  LossFuser(const std::vector<Node>& nodes, const std::vector<ValueId>& outputs,
            const std::vector<bool>& searched, const Trace& trace);

  // Appends nodes that give the output of `loss`, if it is such a loss and nothing else reads its
  // logits. What computed those is then unused.
  bool Append(const Node& loss, Graph& graph) const;

 private:
  const Trace& trace_;
  std::vector<const Node*> producers_;  // By ValueId, of the searched values that have one reader.
};

}  // namespace meshplan

#endif  // MESHPLAN_CORE_MODEL_FUSED_LOSS_H_

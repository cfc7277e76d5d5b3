#include "core/model/backward.h"

#include <algorithm>
#include <vector>

namespace meshplan {
Graph TypedBackward(const Node& node, const Trace& trace) {
  Graph backward = *node.backward;
  const std::vector<ValueId> operands = node.Operands();
  for (size_t i = 0; i < backward.inputs.size(); ++i) {
    const bool is_gradient = i < node.outputs.size();
    const ValueId like = operands[is_gradient ? i : i + backward.outputs.size()];
    backward.inputs[i] = {.value = backward.inputs[i].value, .type = trace.values[like].type};
    if (is_gradient) backward.inputs[i].type.strides.clear();
  }
  return backward;
}

Rule BackwardRule(const Call& call) {
  const Sizes largest = std::ranges::max(call.operands, {}, &Sizes::size);
  std::vector<Labels> labels;
  for (const auto* shapes : {&call.operands, &call.outputs}) {
    for (const Sizes& shape : *shapes) {
      Labels& tensor = labels.emplace_back(shape.size(), kWhole);
      for (int dim = 0; dim < std::min(shape.size(), largest.size()); ++dim) {
        if (shape[dim] != largest[dim] && shape[dim] != 1) break;
        tensor[dim] = dim;
      }
    }
  }
  Rule rule = *LabeledRule(call, labels);
  std::copy_n(rule.operands.begin(), rule.outputs.size(), rule.outputs.begin());
  rule.never_sums = true;
  return rule;
}

}  // namespace meshplan

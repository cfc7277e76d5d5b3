// Which operators are pointwise: those that PyTorch tags so, and a table of those that it leaves
// untagged.

#ifndef MESHPLAN_CORE_TORCH_OPS_POINTWISE_H_
#define MESHPLAN_CORE_TORCH_OPS_POINTWISE_H_

namespace c10 {
class OperatorHandle;
}

namespace meshplan {

// Each element of its result depends only on the same element of its broadcast operands. From that
// follow its Meta kernel, its elementwise cost and its sharding rule.
bool IsPointwise(const c10::OperatorHandle& op);

}  // namespace meshplan

#endif  // MESHPLAN_CORE_TORCH_OPS_POINTWISE_H_
